"""logitree's methods in other people's software."""
