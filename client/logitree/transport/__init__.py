"""A host that is far away."""
