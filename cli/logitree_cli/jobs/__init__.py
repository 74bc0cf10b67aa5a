"""The commands that read rows, and write a result for each."""
