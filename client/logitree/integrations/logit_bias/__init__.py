"""Forced choice through somebody else's OpenAI-compatible API."""
