"""All that a back end does differently on each kind of device. Any plan runs on a CPU."""

from typing import NamedTuple


class Plan(NamedTuple):
    pass_tokens: int
    logits_bytes: int  # Of one chunk of the head's rows.
    reduce_in_graph: bool
    overlaps: bool  # Python goes on while the device computes.
    # For a model in float32 or int16.
    kernels: bool  # Ours run the operators where they can. The groups concern the standard bodies.
    group_cells: int  # Queries times keys, over the tiles that attend at once.
    group_bytes: int  # Of the keys and values that those tiles gather.
    doubling: bool  # Tiles are padded to powers of two, which makes fewer and larger groups.
    # For a model in float16 or bfloat16.
    fused: bool  # ONNX Runtime's fused operators are tried.
    page_tokens: int | None  # None for what CUDA's Flash kernel needs.
    most_queries: int  # New tokens of one sequence, in a call of the attention.


# Each group costs kernel launches in every layer.
_CUDA = Plan(
    pass_tokens=8192,
    logits_bytes=512 << 20,
    reduce_in_graph=True,
    overlaps=True,
    kernels=False,
    group_cells=1 << 22,
    group_bytes=512 << 20,
    doubling=True,
    fused=True,
    page_tokens=None,
    most_queries=1024,  # Flash launches blocks for the longest sequence, in every sequence.
)

PLANS = {
    # A group's attention scores stay within the processor's cache.
    "cpu": Plan(
        pass_tokens=1024,
        logits_bytes=64 << 20,
        reduce_in_graph=False,
        overlaps=False,
        kernels=True,
        group_cells=1 << 16,
        group_bytes=256 << 20,
        doubling=False,
        fused=False,
        page_tokens=16,
        most_queries=64,
    ),
    "cuda": _CUDA,
    # No buffer is promised more than 128 MiB.
    "webgpu": _CUDA._replace(
        pass_tokens=1024,
        logits_bytes=64 << 20,
        overlaps=False,
        group_bytes=64 << 20,
        page_tokens=16,
        most_queries=16,  # From 32 on it takes another kernel, which is wrong on lavapipe.
    ),
}
