"""Padded tensors at the edge of a node, to and from the rows that it works on."""
