"""What a model declares about a tensor, and the one conversion that this host makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from logitree.core.errors import InvalidRequestError
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.tensors.rows import MAX_CELLS
from logitree_nodes.tensors.zero_ended import from_rows, to_rows
from logitree_server.host.datatypes import DATATYPES

_ROWS, _STRINGS = ("UINT8", (-1, -1)), ("BYTES", (-1, 1))


@dataclass(frozen=True, eq=False)
class TensorSpec:
    datatype: str
    shape: tuple[int, ...]  # With the batch dimension, and -1 for any size.
    optional: bool = False

    def __str__(self) -> str:
        return f"{self.datatype} {list(self.shape)}"

    def admits(self, datatype: str, shape: Sequence[int]) -> bool:
        if datatype != self.datatype or len(shape) != len(self.shape):
            return False
        return all(a == b or -1 in (a, b) for a, b in zip(self.shape, shape, strict=True))

    def converts_from(self, source: "TensorSpec") -> bool:
        return {(self.datatype, self.shape), (source.datatype, source.shape)} == {_ROWS, _STRINGS}

    def converted(self, array: Array) -> Array:
        """Between one BYTES text per row and zero-padded UINT8 rows. Others pass as they are."""
        if (self.datatype, self.shape) == _ROWS and _holds_a_text_per_row(array):
            texts = array.ravel().tolist()
            if any(b"\0" in text for text in texts):
                raise InvalidRequestError("a text has a zero byte, which would end its UINT8 row")
            if len(texts) * max(map(len, texts), default=0) > MAX_CELLS:
                raise InvalidRequestError(f"as padded rows, the texts take over {MAX_CELLS} bytes")
            return to_rows(array)
        if (self.datatype, self.shape) == _STRINGS and _holds_rows(array):
            return from_rows(array)
        return array

    def mismatch(self, array: object) -> str | None:
        if not isinstance(array, np.ndarray):
            return f"must be a numpy array, not {type(array).__name__}"
        return mismatch_of(self, array.dtype, array.shape)


def _holds_a_text_per_row(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == object and array.shape[1:] in ((), (1,))


def _holds_rows(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 2


@lru_cache(maxsize=4096)
def mismatch_of(spec: TensorSpec, dtype: np.dtype[Any], shape: tuple[int, ...]) -> str | None:
    datatype = DATATYPES.get(dtype) or str(dtype)
    return None if spec.admits(datatype, shape) else f"must be {spec}, not {datatype} {list(shape)}"
