"""The CUDA kernels, in OpenAI's Triton language. `backends/cuda/` compiles and launches them.

No sum depends on the batch: a product walks its whole depth in order, attention walks its keys in
blocks at fixed positions, and each result has one writer. The compiler may fuse no multiplication
with an addition, so each `fma` is written out.

A parameter in capitals is fixed when the kernel is compiled, and so is whether a tensor is None.
"""
