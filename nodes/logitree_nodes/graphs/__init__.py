"""A described model, written as ONNX graphs."""
