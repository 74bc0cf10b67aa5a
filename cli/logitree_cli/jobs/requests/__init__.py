"""From a file and the flags to the requests that each row makes."""
