"""The tensors of a checkpoint's text model, as a family asks for them."""

import re
from pathlib import Path

import msgspec
import numpy as np

from logitree_nodes.graphs.checkpoint.model import Checkpoint
from logitree_nodes.graphs.checkpoint.tensors import FLOATS, read_tensors
from logitree_nodes.graphs.checkpoint.weight import Weight
from logitree_nodes.graphs.checkpoint.wrappers import outermost, text_name, towers
from logitree_nodes.runtime.node import ModelError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
SAFETENSORS = {_WHOLE, _INDEX}
_ROOT = re.compile(r"^(model|transformer|gpt_neox)\.")  # A model saved without its head lacks it.
_BUFFER = re.compile(r"\.((attn|attention)\.(masked_)?bias|inv_freq)$")  # Masks and tables.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = {n: x for path in weight_files(checkpoint) for n, x in read_tensors(path).items()}
        beside = towers(stored)
        self._tensors = {text_name(n): x for n, x in stored.items() if outermost(n) not in beside}
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str, *shape: int, part: tuple[int | slice, ...] = ()) -> Weight:
        """With `part`, no more than that index of the tensor is ever read."""
        if name not in self and (bare := _ROOT.sub("", name)) in self:
            name = bare
        if name not in self:
            raise ModelError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {tensor.dtype}: use an unquantised checkpoint")
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")
        self._asked.add(name)
        slices = [at if isinstance(at, slice) else slice(at, at + 1 or None) for at in part]
        index = *slices, *[slice(None)] * (len(shape) - len(part))
        left = np.broadcast_to(0, shape)[part].shape
        stored = FLOATS[tensor.dtype].replace("64", "32")
        return Weight(name, left, lambda: tensor.read(index).reshape(left), stored=stored)

    def unused(self) -> list[str]:
        return sorted(
            name for name in self._tensors.keys() - self._asked if not _BUFFER.search(name)
        )


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    """One file, or its shards."""
    whole = checkpoint.path(_WHOLE)
    if not any(map(checkpoint.has, SAFETENSORS)):
        raise ModelError(
            f"{whole.parent} has no {_WHOLE}. logitree does not load pickled weights: "
            "convert them with transformers' save_pretrained"
        )
    if whole.exists():
        return [whole]
    shards = checkpoint.settings(_Index, _INDEX).weight_map.values()
    return [whole.with_name(Path(shard).name or _WHOLE) for shard in sorted(set(shards))]
