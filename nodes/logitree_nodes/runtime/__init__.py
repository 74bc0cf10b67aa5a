"""What a node is, and what runs one on either host."""
