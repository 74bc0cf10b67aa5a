"""What a model is: its checkpoint, and its family's description of it. Nothing here knows ONNX."""
