"""All that a back end does differently on a CPU and on a GPU. Either plan runs on either."""

from typing import NamedTuple


class Plan(NamedTuple):
    pass_tokens: int
    logits_bytes: int  # Of one chunk of the head's rows.
    group_cells: int  # Queries times keys, over the tiles that attend at once.
    group_bytes: int  # Of the keys and values that those tiles gather.
    doubling: bool  # Tiles are padded to powers of two, which makes fewer and larger groups.
    reduce_in_graph: bool
    kernels: bool  # Ours run the operators where they can. The groups concern the standard bodies.


PLANS = {
    # A group's attention scores stay within the processor's cache.
    "cpu": Plan(
        pass_tokens=1024,
        logits_bytes=64 << 20,
        group_cells=1 << 16,
        group_bytes=256 << 20,
        doubling=False,
        reduce_in_graph=False,
        kernels=True,
    ),
    # Each group costs kernel launches in every layer.
    "cuda": Plan(
        pass_tokens=4096,
        logits_bytes=128 << 20,
        group_cells=1 << 22,
        group_bytes=512 << 20,
        doubling=True,
        reduce_in_graph=True,
        kernels=False,
    ),
}
