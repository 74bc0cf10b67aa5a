"""What a run found over all its rows."""
