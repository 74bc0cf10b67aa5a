"""What a family describes its model with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np

from logitree_nodes.runtime.arrays import Array, Ints
from logitree_nodes.runtime.node import ModelError

_SLAB_NUMBERS = 1 << 19  # So that a slab stays in the processor's cache until it is written.


@dataclass(frozen=True)
class Weight:
    """An array that is read only as it is written out, so a build holds one at a time."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]  # In any type, and perhaps as a view of its file.
    dtype: str = "float32"
    stored: str = "float32"  # A type that holds its values exactly, as its checkpoint does.

    def load(self) -> Array:
        return self._converted(self.read())

    def slabs(self) -> Iterator[Array]:
        """Its rows, a few at a time."""
        return (self._converted(slab) for [slab] in _slabs([self]))

    def mapped(self, change: Callable[[Array], Array]) -> "Weight":
        """With other values, of the same shape."""
        return Weight(self.name, self.shape, lambda: change(self.load()))

    def transposed(self) -> "Weight":
        return replace(self, shape=self.shape[::-1], read=lambda: self.read().T)

    def columns(self, index: slice | Ints) -> "Weight":
        shape = *self.shape[:-1], len(np.arange(self.shape[-1])[index])
        return replace(self, shape=shape, read=lambda: self.read()[..., index])

    def about_its_mean(self) -> tuple["Weight", "Weight"]:
        """The mean of the columns, and what is left of each."""

        def mean(array: Array) -> Array:
            return np.asarray(array.mean(axis=1, keepdims=True, dtype=np.float64), np.float32)

        return (
            Weight(self.name, (self.shape[0], 1), lambda: mean(self.load())),
            Weight(self.name, self.shape, lambda: (array := self.load()) - mean(array)),
        )

    def rounded(self, dtype: str) -> "Weight":
        return replace(self, dtype=dtype)

    def _converted(self, array: Array) -> Array:
        with np.errstate(over="ignore"):
            result = np.asarray(array, self.dtype)
        may_overflow = self.dtype == "float16" and array.dtype != result.dtype
        if may_overflow and _has_infinity(result) and (np.isinf(result) & ~np.isinf(array)).any():
            raise ModelError(f"{self.name} does not fit float16: use bfloat16")
        return result


@dataclass(frozen=True)
class Stack(Weight):
    """Matrices one below the other, which are never in memory together."""

    groups: tuple[tuple[Weight, ...], ...] = ()  # The rows of a group's matrices alternate.

    @staticmethod
    def of(groups: Sequence[Sequence[Weight]], dtype: str) -> "Stack":
        rounded = tuple(tuple(part.rounded(dtype) for part in group) for group in groups)
        parts = [part for group in rounded for part in group]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        stack = Stack(
            parts[0].name, shape, lambda: np.vstack([*stack.slabs()]), dtype, dtype, rounded
        )
        return stack

    def slabs(self) -> Iterator[Array]:
        for group in self.groups:
            for slabs in _slabs(group):
                each = [part._converted(slab) for part, slab in zip(group, slabs, strict=True)]
                yield np.hstack(each).reshape(-1, self.shape[1]) if each[1:] else each[0]


def _slabs(weights: Sequence[Weight]) -> Iterator[list[Array]]:
    arrays = [weight.read() for weight in weights]
    step = max(_SLAB_NUMBERS * len(arrays[0]) // max(arrays[0].size, 1), 1)
    return ([x[at : at + step] for x in arrays] for at in range(0, len(arrays[0]), step))


def _has_infinity(halves: Array) -> bool:
    """Or a NaN. By their bits, which takes a twentieth of the time of `np.isinf`."""
    return bool(halves.view(np.int16).max() >= 0x7C00 or halves.view(np.uint16).max() >= 0xFC00)
