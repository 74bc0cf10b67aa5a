"""The coarse operators that the skeleton is written in, each with its body in standard ONNX.

A body is its operator's specification, its fallback and its test oracle. A kernel takes its
place: one of `kernels/c/` on a CPU, and one of `kernels/cuda/` on an NVIDIA GPU.
"""
