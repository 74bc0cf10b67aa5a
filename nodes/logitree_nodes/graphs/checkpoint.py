"""A model folder as Hugging Face lays it out. Only JSON and safetensors are ever read."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.runtime.node import ModelError

T = TypeVar("T")

_FLOAT_TYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
SAFETENSORS = {_WHOLE, _INDEX}
_ROOT = re.compile(r"^(model|transformer|gpt_neox)\.")  # A model saved without its head lacks it.
_BUFFER = re.compile(r"\.((attn|attention)\.(masked_)?bias|inv_freq)$")  # Masks and tables.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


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
        return replace(parts[0], shape=shape, load=lambda: np.hstack([x.load() for x in parts]))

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


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self.read_json("config.json") if self.has("config.json") else {}

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            text = (self.folder / name).read_text(encoding="utf-8-sig")
            return msgspec.convert(json.loads(text), dict[str, Any])  # Some hold Infinity.
        except FileNotFoundError:
            raise ModelError(f"{self.folder} has no {name}") from None
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.folder / name} is not a JSON object: {error}") from None

    def settings(
        self, kind: type[T], name: str = "config.json", aliases: Mapping[str, str] | None = None
    ) -> T:
        """A file as a typed struct, whose defaults and aliases are those of transformers."""
        fields = self.read_json(name) if self.has(name) else {}
        fields |= {own: fields[alias] for alias, own in (aliases or {}).items() if alias in fields}
        try:
            return msgspec.convert(fields, kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"{name} has a setting that logitree cannot use: {error}") from None


class Weights:
    """The tensors of a checkpoint, in one file or in shards."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        self._asked: set[str] = set()
        for path in weight_files(checkpoint):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  It is not a dict.
                        tensor = file.get_slice(name)
                        self._stored[name] = path, tensor.get_dtype(), tuple(tensor.get_shape())
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path} ({error}): download it again") from None

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def get(self, name: str, *shape: int, part: tuple[int | slice, ...] = ()) -> Weight:
        """With `part`, no more than that index of the tensor is ever read."""
        if name not in self and (bare := _ROOT.sub("", name)) in self:
            name = bare
        if name not in self:
            raise ModelError(f"the checkpoint has no tensor {name}")
        path, dtype, stored_shape = self._stored[name]
        if dtype not in _FLOAT_TYPES:
            raise ModelError(f"{name} is stored as {dtype}: use an unquantised checkpoint")
        if stored_shape != shape:
            raise ModelError(f"{name} has shape {stored_shape}, but config.json implies {shape}")
        self._asked.add(name)

        def load() -> Floats:
            with safe_open(path, "numpy") as file:
                stored = file.get_slice(name)[part] if part else file.get_tensor(name)
                return np.asarray(stored, np.float32)

        return Weight(name, np.broadcast_to(0, shape)[part].shape, load, stored=_FLOAT_TYPES[dtype])

    def skip(self, *names: str) -> None:
        """A checkpoint may have these, though the model has no use for them."""
        self._asked.update(names)

    def unused(self) -> list[str]:
        return sorted(
            name for name in self._stored.keys() - self._asked if not _BUFFER.search(name)
        )


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.folder
    if not any(map(checkpoint.has, SAFETENSORS)):
        raise ModelError(
            f"{folder} has no {_WHOLE}. logitree does not load pickled weights: "
            "convert them with transformers' save_pretrained"
        )
    if checkpoint.has(_WHOLE):
        return [folder / _WHOLE]
    shards = checkpoint.settings(_Index, _INDEX).weight_map.values()
    return [folder / Path(shard).name for shard in sorted(set(shards))]
