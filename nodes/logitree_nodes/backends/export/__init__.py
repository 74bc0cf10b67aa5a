"""The back end for a user's own ONNX file, which has no KV cache."""
