"""What the divergence node is made of."""
