"""`logitree compare`: two result files for the same rows."""
