"""One GPU, with the kernels that have been loaded onto it."""

from functools import cache
from typing import NamedTuple

from logitree_nodes.backends.cuda import compiler, driver
from logitree_nodes.backends.cuda.compiler import Variant
from logitree_nodes.backends.cuda.driver import Buffer, Context
from logitree_nodes.backends.cuda.tiles import tiles_for

MOST_RESIDENT = 2  # Programs for each processor, of a kernel that has descriptors.
_SCRATCH_BYTES = 1 << 20  # For those.


class DoesNotFit(Exception):
    """Its text completes "its kernel ..."."""


class Kernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    last_arguments: tuple[int, int]  # Triton adds these to every kernel's own.


class Gpu(Context):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.tiles, self._scratch = tiles_for(self.capability), Buffer(self, _SCRATCH_BYTES)
        self.kernel = cache(self._load)
        self.passed = set[object]()  # The checks that need not be repeated.

    def _load(self, variant: Variant) -> Kernel:
        binary = compiler.compile_kernel(variant, self.capability)
        assert binary.scratch_bytes * MOST_RESIDENT * self.processors <= self._scratch.size
        if (shared := binary.shared_bytes) > self.shared_bytes:
            raise DoesNotFit(f"needs {shared:,} bytes of shared memory, of {self.shared_bytes:,}")
        function = driver.load(binary.image, binary.name, shared)
        return Kernel(function, binary.threads, shared, (self._scratch.address, 0))


gpu_at = cache(Gpu)
"""Models on one GPU have its kernels in common, and so does a model with the one it replaces."""
