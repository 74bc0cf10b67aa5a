"""The processor that a model runs on."""

from dataclasses import dataclass
from typing import NamedTuple


class Profile(NamedTuple):
    """All that a back end does differently on each kind of device. Any profile runs on a CPU."""

    pass_tokens: int
    logits_bytes: int  # That the head may take at once.
    c_kernels: bool
    # For operators that run as their standard bodies.
    reduce_in_graph: bool
    group_cells: int  # Queries times keys, over the tiles that attend at once.
    group_bytes: int  # Of the keys and values that those tiles gather.
    doubling: bool  # Tiles are padded to powers of two, which makes fewer and larger groups.

    def head_rows(self, vocabulary: int) -> int:
        """How many rows of logits there may be at once."""
        return max(self.logits_bytes // (4 * vocabulary), 1)


# Each group costs kernel launches in every layer.
_CUDA = Profile(
    pass_tokens=66 * 128,  # So many tiles of rows leave none of an H100's 132 processors idle.
    logits_bytes=512 << 20,
    c_kernels=False,
    reduce_in_graph=True,
    group_cells=1 << 22,
    group_bytes=512 << 20,
    doubling=True,
)

PROFILES = {
    # A group's attention scores stay within the processor's cache.
    "cpu": Profile(
        pass_tokens=1024,
        logits_bytes=64 << 20,
        c_kernels=True,
        reduce_in_graph=False,
        group_cells=1 << 16,
        group_bytes=256 << 20,
        doubling=False,
    ),
    "cuda": _CUDA,
    # No buffer is promised more than 128 MiB.
    "webgpu": _CUDA._replace(pass_tokens=1024, logits_bytes=64 << 20, group_bytes=64 << 20),
}


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    threads: int = 1
    isa: str | None = None  # The instruction set of our kernels, if they are in use.
    swappable: bool = False  # The model may be replaced, and its files written to, while it runs.

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    @property
    def profile(self) -> Profile:
        return PROFILES[self.kind]
