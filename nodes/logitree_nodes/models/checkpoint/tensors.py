"""The tensors of a safetensors file, of which no more is read than is asked for."""

import json
import re
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Importing it teaches numpy the narrow types.
import numpy as np
from safetensors import SafetensorError, safe_open

from logitree_nodes.runtime.arrays import Array, Floats
from logitree_nodes.runtime.node import ModelError

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
EIGHT_BITS = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
INTEGERS = {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"}
_TYPES = FLOATS | EIGHT_BITS | INTEGERS
_ROOT = re.compile(r"^(model|transformer|gpt_neox)\.")

Part = tuple[slice, ...]
"""A slice of every axis."""


class Tensor(NamedTuple):
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    read: Callable[[Part], Floats]  # Into an array that the caller may change.
    view: Callable[[Part], Array] | None = None  # With no copy, if a file has it as it is.

    def whole(self) -> Floats:
        return self.read((slice(None),) * len(self.shape))

    def stored(self) -> Array:
        """In its own type."""
        return (self.view or self.read)((slice(None),) * len(self.shape))

    @staticmethod
    def unread(dtype: str, shape: tuple[int, ...]) -> "Tensor":
        """Of a file that is not here. Ones stand for its values, which no size depends on."""
        return Tensor(
            dtype, shape, lambda part: np.array(np.broadcast_to(np.float32(1), shape)[part])
        )


def stored_name(name: str, names: Container[str]) -> str:
    """A model that was saved without its head lacks the first word of every name."""
    return bare if name not in names and (bare := _ROOT.sub("", name)) in names else name


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. It cannot give numpy floats of 8 bits, so we map it too."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            names, start = checked.keys(), file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"cannot read {path} ({error}): download it again") from None

    def view(name: str, part: Part) -> Array:
        entry = header[name]
        offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
        mapped = np.memmap(path, _TYPES[entry["dtype"]], "r", offset, shape or (1,))
        return np.asarray(mapped.reshape(shape)[part])

    def tensor(name: str) -> Tensor:
        entry, own = header[name], partial(view, name)
        return Tensor(entry["dtype"], tuple(entry["shape"]), lambda x: own(x).astype("f4"), own)

    return {name: tensor(name) for name in names}
