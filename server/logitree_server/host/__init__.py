"""Runs a Triton model repository in this process, and builds and swaps its language models."""
