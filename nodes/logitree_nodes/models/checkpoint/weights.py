"""The tensors of a checkpoint's text model, as a family asks for them."""

import re
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint.files import read_json, typed
from logitree_nodes.models.checkpoint.merging import merged, with_embedding
from logitree_nodes.models.checkpoint.model import Checkpoint
from logitree_nodes.models.checkpoint.quantised import widened
from logitree_nodes.models.checkpoint.tensors import FLOATS, Tensor, read_tensors, stored_name
from logitree_nodes.models.checkpoint.weight import Weight
from logitree_nodes.models.checkpoint.wrappers import outermost, text_name, towers
from logitree_nodes.runtime.node import ModelError

WHOLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
SAFETENSORS = {WHOLE_FILE, INDEX_FILE}
_BUFFER = re.compile(r"\.((attn|attention)\.(masked_)?bias|inv_freq)$")  # Masks and tables.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, read: Callable[[Path], dict[str, Tensor]] = read_tensors
    ) -> None:
        if checkpoint.gguf:
            stored = checkpoint.gguf.tensors()
        else:
            stored = {n: x for path in weight_files(checkpoint) for n, x in read(path).items()}
        beside = towers(stored)
        text = {text_name(name): x for name, x in stored.items() if outermost(name) not in beside}
        self._tensors = base = with_embedding(widened(text, checkpoint.config), checkpoint.config)
        if checkpoint.adapter:
            self._tensors = merged(self._tensors, checkpoint.adapter, checkpoint.config, beside)
        self._asked: set[str] = set()
        self._new_biases = {x for x in self._tensors.keys() - base.keys() if x.endswith(".bias")}

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def get(self, name: str, *shape: int, part: tuple[int | slice, ...] = ()) -> Weight:
        """With `part`, no more than that index of the tensor is ever read."""
        if (name := stored_name(name, self)) not in self:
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
        stored, read = FLOATS[tensor.dtype].replace("64", "32"), tensor.view or tensor.read
        return Weight(name, left, lambda: read(index).reshape(left), stored=stored)

    def has_new_bias(self, module: str) -> bool:
        """Whether a LoRA has given it one."""
        return stored_name(f"{module}.bias", self) in self._new_biases

    def skip(self, *names: str) -> None:
        """A checkpoint may have these, though the model has no use for them."""
        self._asked.update(names)

    def unused(self) -> list[str]:
        """Raises for what a LoRA adds, since the model was trained with that."""
        if lost := self._new_biases - self._asked:
            raise ModelError(f"logitree cannot give this layer a lora_bias: {min(lost)}")
        return sorted(
            name for name in self._tensors.keys() - self._asked if not _BUFFER.search(name)
        )


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    """One file, or its shards."""
    folder = checkpoint.base
    if (folder / WHOLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / WHOLE_FILE]
    shards = typed(read_json(folder / INDEX_FILE), _Index, INDEX_FILE).weight_map.values()
    return [folder / Path(shard).name for shard in sorted(set(shards))]
