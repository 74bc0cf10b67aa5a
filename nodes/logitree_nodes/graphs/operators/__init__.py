"""The coarse operators that the skeleton is written in, each with its body in standard ONNX.

A body is its operator's specification, its fallback and its test oracle. On a CPU, the kernel of
the same name in `kernels/c/` takes its place.
"""
