"""What a family describes its model with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np

from logitree_nodes.runtime.arrays import Array, Ints
from logitree_nodes.runtime.node import ModelError


@dataclass(frozen=True)
class Weight:
    """An array that is read only as it is written out, so a build holds one at a time."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Array]
    dtype: str = "float32"
    stored: str = "float32"  # A type that holds its values exactly, as its checkpoint does.

    @staticmethod
    def joined(parts: Sequence["Weight"]) -> "Weight":
        """Their columns side by side."""
        shape = *parts[0].shape[:-1], sum(part.shape[-1] for part in parts)
        first, stored = parts[0], {part.stored for part in parts}
        first = first if len(stored) == 1 else replace(first, stored="float32")
        return replace(first, shape=shape, load=lambda: np.hstack([x.load() for x in parts]))

    def mapped(self, change: Callable[[Array], Array]) -> "Weight":
        """With other values, of the same shape."""
        return Weight(self.name, self.shape, lambda: np.asarray(change(self.load()), np.float32))

    def transposed(self) -> "Weight":
        return replace(self, shape=self.shape[::-1], load=lambda: self.load().T)

    def columns(self, index: slice | Ints) -> "Weight":
        shape = *self.shape[:-1], len(np.arange(self.shape[-1])[index])
        return replace(self, shape=shape, load=lambda: self.load()[..., index])

    def about_its_mean(self) -> tuple["Weight", "Weight"]:
        """The mean of the columns, and what is left of each."""

        def mean(array: Array) -> Array:
            return np.asarray(array.mean(axis=1, keepdims=True, dtype=np.float64), np.float32)

        return (
            Weight(self.name, (self.shape[0], 1), lambda: mean(self.load())),
            Weight(self.name, self.shape, lambda: (array := self.load()) - mean(array)),
        )

    def rounded(self, dtype: str) -> "Weight":
        def load() -> Array:
            try:
                with np.errstate(over="raise"):
                    return self.load().astype(dtype, order="C")
            except FloatingPointError:
                raise ModelError(f"{self.name} does not fit {dtype}: use bfloat16") from None

        return self if dtype == self.dtype else replace(self, load=load, dtype=dtype)
