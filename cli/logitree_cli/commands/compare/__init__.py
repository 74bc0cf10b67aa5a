"""`logitree compare`: the results of several runs for the same rows."""
