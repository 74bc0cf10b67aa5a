"""The scheduler, its batches and the KV cache. They know a model only as a `Backend`."""
