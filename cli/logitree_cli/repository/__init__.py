"""Writing a model repository, and updating one."""
