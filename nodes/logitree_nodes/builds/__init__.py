"""Builds a model's ONNX graphs from its config.json and safetensors."""
