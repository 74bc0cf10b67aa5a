"""The tensors of a safetensors file, of which no more is read than is asked for."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Importing it teaches numpy the narrow types.
import numpy as np
from safetensors import SafetensorError, safe_open

from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.node import ModelError

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

Part = tuple[slice, ...]
"""A slice of every axis."""


class Tensor(NamedTuple):
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    read: Callable[[Part], Floats]  # Into an array that the caller may change.

    def whole(self) -> Floats:
        return self.read((slice(None),) * len(self.shape))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. It cannot give numpy floats of 8 bits, so we map it too."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            names, start = checked.keys(), file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"cannot read {path} ({error}): download it again") from None

    def read(name: str, part: Part) -> Floats:
        entry = header[name]
        offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
        mapped = np.memmap(path, FLOATS[entry["dtype"]], "r", offset, shape or (1,))
        return np.array(mapped.reshape(shape)[part], np.float32)

    return {
        name: Tensor(header[name]["dtype"], tuple(header[name]["shape"]), partial(read, name))
        for name in names
    }
