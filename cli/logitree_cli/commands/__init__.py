"""Each command, and the flags of them all. `score` and its kind are in `jobs`."""
