"""The settings of families with a sliding window, in every layer or in some."""

from typing import Any, Literal, get_args

import msgspec

from logitree_nodes.models.decoder import Size
from logitree_nodes.models.families import llama
from logitree_nodes.models.rotary import Rope, read_rope
from logitree_nodes.runtime.node import ModelError

Kind = Literal["full_attention", "sliding_attention"]


class Uniform(llama.Config):
    sliding_window: Size | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window


class Mixed(llama.Config):
    sliding_window: Size | None = 4096
    layer_types: list[Kind] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")

    def usually_slides(self, index: int) -> bool:
        """Without `layer_types`."""
        return True

    def kind(self, index: int) -> Kind:
        if self.layer_types:
            return self.layer_types[index]
        return "sliding_attention" if self.usually_slides(index) else "full_attention"

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.kind(index) == "sliding_attention" else None


class _Ropes(msgspec.Struct):
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # An older config's, for layers without a window.

    def __post_init__(self) -> None:
        for key, own in (self.rope_parameters or {}).items():
            if key not in get_args(Kind) or not isinstance(own, dict | None):
                raise ValueError(
                    f"rope_parameters has {key}: nest its settings under full_attention and "
                    "sliding_attention, as they apply"
                )


def rope_by_kind(family: llama.Llama[Any], kind: Kind, usual: dict[str, Any]) -> Rope:
    """Where each kind of layer has a RoPE of its own. `usual` is for a config that gives none."""
    ropes = family.checkpoint.settings(_Ropes)
    own = (ropes.rope_parameters or {}).get(kind) or usual
    if kind == "full_attention":
        own = own | (ropes.rope_scaling or {})
    context = family.config.max_position_embeddings
    rope = read_rope({"rope_parameters": own}, context, rope_theta=usual["rope_theta"])
    if rope.rope_type == "longrope":
        raise ModelError("config.json sets longrope, which this family lacks")
    return rope
