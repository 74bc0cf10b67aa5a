"""The copies of one pass. They go through pinned memory, so they are queued and nothing waits."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.driver import Buffer, Context, Event
from logitree_nodes.backends.cuda.program import Tensor, aligned, itemsize
from logitree_nodes.runtime.arrays import Array

_FIRST_BYTES = 4 << 20


class Placed(NamedTuple):
    """An array on the GPU."""

    tensor: Tensor
    shape: Sequence[int]


class Staging:
    def __init__(self, context: Context) -> None:
        self._context, self._event = context, Event(context)
        self._blocks: list[tuple[Array, Buffer]] = []  # The host's memory, and as much on the GPU.
        self._grow(_FIRST_BYTES)

    def __enter__(self) -> "Staging":
        """Starts a pass. What an earlier one received here is then gone."""
        self.wait()
        self._blocks, self._used = self._blocks[-1:], 0
        return self

    def __exit__(self, *_: object) -> None:
        self._event.queue()

    def wait(self) -> None:
        """Until the pass is over."""
        self._event.wait()

    def send(self, arrays: Mapping[str, Array]) -> dict[str, Placed]:
        """In one copy."""
        sizes = [aligned(array.nbytes) for array in arrays.values()]
        (host, address), start, placed = self._take(sum(sizes)), 0, {}
        for (name, array), size in zip(arrays.items(), sizes, strict=True):
            host[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
            placed[name] = Placed(Tensor(address + start, _name(array.dtype)), array.shape)
            start += size
        driver.queue_upload(address, host)
        return placed

    def receive(self, tensor: Tensor, *shape: int) -> Array:
        """It holds nothing until the pass is over."""
        size = math.prod(shape) * itemsize(tensor.dtype)
        driver.queue_download(host := self._take(aligned(size))[0][:size], tensor.address)
        return host.view(tensor.dtype).reshape(shape)

    def _take(self, size: int) -> tuple[Array, int]:
        if self._used + size >= (room := self._blocks[-1][1].size):  # An empty array needs a place.
            self._grow(2 * max(size, room))
        (host, mirror), start, self._used = self._blocks[-1], self._used, self._used + size
        return host[start : self._used], mirror.address + start

    def _grow(self, size: int) -> None:
        self._blocks.append((driver.pinned(self._context, size), Buffer(self._context, size)))
        self._used = 0


_name = cache(lambda dtype: str(dtype.name))  # numpy works it out anew each time.
