"""From requests to tensors, and from tensors to results, on any host."""
