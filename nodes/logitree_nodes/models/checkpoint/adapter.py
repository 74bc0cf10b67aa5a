"""A LoRA as PEFT saves it: its settings, and what it has for each tensor of its base."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from logitree_nodes.models.checkpoint.files import read_json, typed
from logitree_nodes.models.checkpoint.tensors import FLOATS, Tensor
from logitree_nodes.runtime.node import ModelError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_IT = "merge it with PEFT's merge_and_unload, and name the result"

_Rank = Annotated[int, msgspec.Meta(gt=0)]

# With these, the adapted model is not its base with a product added to some matrices.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("target_parameters", "use_bdlora", "use_qalora"),
)
# Other ways to start, such as PiSSA's, change the base as PEFT loads it.
_PLAIN_STARTS = True, False, "eva", "gaussian", "mica", "nora", "orthogonal"
_ROLES = {  # By the end of a tensor's name: what of its module it changes, and how.
    ".lora_A.weight": ("weight", "A"),
    ".lora_B.weight": ("weight", "B"),
    ".lora_B.bias": ("bias", "offset"),
    ".lora_embedding_A": ("weight", "A"),
    ".lora_embedding_B": ("weight", "B"),
    ".lora_magnitude_vector": ("weight", "magnitude"),
    ".lora_magnitude_vector.weight": ("weight", "magnitude"),
    ".token_adapter.trainable_tokens_delta": ("weight", "rows"),
}
_FROZEN = re.compile(r"(\.token_adapter)?\.(base_layer|original_module)(?=\.)")


class LoraConfig(msgspec.Struct):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @staticmethod
    def read(folder: Path) -> "LoraConfig":
        fields = read_json(folder / ADAPTER_CONFIG)
        if (task := fields.get("task_type")) not in (None, "CAUSAL_LM"):
            raise ModelError(f"{ADAPTER_CONFIG} has the task_type {task}: use one for CAUSAL_LM")
        if (kind := fields.get("peft_type")) != "LORA":
            raise ModelError(f"logitree merges the peft_type LORA, not {kind}: {MERGE_IT}")
        is_plain = fields.get("init_lora_weights", True) in _PLAIN_STARTS
        for name in (*_UNMERGEABLE, *["init_lora_weights"] * (not is_plain)):
            if fields.get(name):
                raise ModelError(f"logitree cannot merge {name}={fields[name]}: {MERGE_IT}")
        return typed(fields, LoraConfig, ADAPTER_CONFIG)

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens(self, module: str) -> list[int]:
        """The rows of it that were trained."""
        if isinstance(indices := self.trainable_token_indices, dict):
            own = (ids for end, ids in indices.items() if module.endswith(end))
            return next(own, next(iter(indices.values()), []))  # A tied head has no entry.
        return indices or []


@dataclass
class Change:
    """To one tensor, by role: those of `_ROLES`, a `trained` copy, and a `frozen` one."""

    module: str = ""  # As it was called in training, which the patterns go by.
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def replacement(self) -> Tensor | None:
        return self.tensors.get("trained") or self.tensors.get("frozen")


class Adapter:
    def __init__(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self.folder, self.settings = folder, LoraConfig.read(folder)
        self.changes: dict[str, Change] = defaultdict(Change)
        for key, tensor in tensors.items():
            if tensor.dtype not in FLOATS:
                raise ModelError(f"the LoRA's {key} is stored as {tensor.dtype}: {MERGE_IT}")
            name, role = _role(key.removeprefix("base_model.model."))
            self.changes[name].module = name.rpartition(".")[0]
            self.changes[name].tensors[role] = tensor
        if not self.changes:
            raise ModelError(f"{folder / ADAPTER_WEIGHTS} holds no tensors: save the LoRA again")


def _role(key: str) -> tuple[str, str]:
    for end, (leaf, role) in _ROLES.items():
        if key.endswith(end):
            return f"{key.removesuffix(end)}.{leaf}", role
    name, is_frozen = _FROZEN.subn("", key)
    return name.replace(".modules_to_save.", "."), "frozen" if is_frozen else "trained"


def _by_pattern(values: dict[str, Any] | None, module: str, usual: float) -> float:
    for pattern, value in (values or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        except re.error as error:
            raise ModelError(f"{ADAPTER_CONFIG} has the pattern {pattern!r}: {error}") from None
    return usual
