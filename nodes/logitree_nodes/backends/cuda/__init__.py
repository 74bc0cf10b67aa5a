"""The back end for NVIDIA's GPUs. ONNX Runtime runs the graphs, and our kernels their operators.

A model starts in `lowering`, and a pass in `backend`.
"""
