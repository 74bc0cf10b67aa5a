"""From results to lines, and from those to a stream, a file or a table."""
