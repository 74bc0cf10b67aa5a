"""Runs built graphs on a device. Nothing else imports ONNX Runtime."""
