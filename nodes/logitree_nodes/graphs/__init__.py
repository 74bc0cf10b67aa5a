"""Each family of models, written as ONNX graphs."""
