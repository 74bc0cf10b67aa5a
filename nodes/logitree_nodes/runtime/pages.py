"""Large arrays that take memory only as far as they are written."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from logitree_nodes.runtime.arrays import Array


def untouched_zeros(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """numpy's zeros may be in memory that an earlier model freed, and are then written at once."""
    size = math.prod(shape)
    pages = mmap.mmap(-1, max(size * np.dtype(dtype).itemsize, 1), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, size).reshape(shape)
