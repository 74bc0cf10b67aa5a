"""The frequencies of rotary position embeddings.

transformers computes them, and the angles, in float32 whatever the model's type. Models are
trained with that rounding, and it shows at far positions, so it is repeated here.
"""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from logitree_nodes.models.decoder import Rotary, Size
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.node import ModelError

Positive = Annotated[float, msgspec.Meta(gt=0)]
_Type = Literal["default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"]


class Rope(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: _Type = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    attention_factor: float | None = None
    original_max_position_embeddings: Size = 1
    # Llama 3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # LongRoPE
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # YaRN
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    # Some YaRN checkpoints carry these, and transformers does not read them.
    attn_factor: Any = None
    finetuned: Any = None
    max_position_embeddings: Any = None
    # An image has several axes of positions, which are all alike in a text.
    mrope_section: Any = None
    mrope_interleaved: Any = None


def read_rope(config: dict[str, Any], context: int, **defaults: float | None) -> Rope:
    """Newer configs nest everything in `rope_parameters`; older ones spread it out."""
    try:
        nested = nested_rope(config)
        fields = {
            "rope_type": nested.pop("type", "default"),
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "original_max_position_embeddings": context,
        }
        fields |= defaults | nested
        if original := config.get("original_max_position_embeddings"):
            fields["original_max_position_embeddings"] = original
        rope = msgspec.convert({k: v for k, v in fields.items() if v is not None}, Rope)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"config.json has a RoPE setting that logitree cannot use: {error}"
        ) from None
    if rope.rope_type in ("longrope", "yarn") and fields.get("factor") is None:
        rope.factor = context / rope.original_max_position_embeddings
    return rope


def nested_rope(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of the settings that are nested, under either name."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ModelError(f"config.json has {nested!r} where RoPE's settings should be an object")
    return dict(nested)


def rotary(rope: Rope, head_size: int) -> Rotary:
    if rope.rope_type == "proportional":  # The whole head's waves, of which the slow ones stand.
        whole = rotary(replace(rope, rope_type="linear", partial_rotary_factor=1), head_size)
        whole.frequencies[int(rope.partial_rotary_factor * head_size // 2) :] = 0
        return whole
    width = int(head_size * rope.partial_rotary_factor)
    if width % 2 or not width:
        raise ModelError(f"config.json turns {width} dimensions of a head, and RoPE needs pairs")
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    waves = (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    plain, factor = np.reciprocal(waves), np.float32(rope.factor)
    slowed = np.asarray(plain / factor, np.float32)
    match rope.rope_type:
        case "default" | "dynamic":  # Dynamic scaling starts where the context ends.
            return Rotary(plain)
        case "linear":
            return Rotary(slowed)
        case "llama3":
            return Rotary(_blend(slowed, plain, _llama3_kept(rope, plain)))
        case "yarn":
            blended = _blend(np.reciprocal(factor * waves), plain, _yarn_kept(rope, width))
            return Rotary(blended, rope.attention_factor or _yarn_amplitude(rope))
        case "longrope":
            return _longrope(rope, waves)


def _longrope(rope: Rope, waves: Floats) -> Rotary:
    if not len(rope.short_factor) == len(rope.long_factor) == len(waves):
        raise ModelError(
            f"config.json needs {len(waves)} numbers in each of longrope's short_factor and "
            "long_factor"
        )
    short, long = np.reciprocal(np.array([rope.short_factor, rope.long_factor], np.float32) * waves)
    original = rope.original_max_position_embeddings
    usual = math.sqrt(1 + math.log(max(rope.factor, 1), max(original, 2)))
    amplitude = rope.attention_factor or usual
    if rope.short_factor == rope.long_factor:
        return Rotary(short, amplitude)
    return Rotary(short, amplitude, short_context=original, long_frequencies=long)


def _yarn_amplitude(rope: Rope) -> float:
    growth = math.log(max(rope.factor, 1)) / 10
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth


def _blend(slowed: Floats, plain: Floats, kept: Floats) -> Floats:
    """Waves that turn many times in the original context are kept, and the others slowed."""
    return np.asarray((1 - kept) * slowed + kept * plain, np.float32)


def _llama3_kept(rope: Rope, plain: Floats) -> Floats:
    turns = rope.original_max_position_embeddings * plain / np.float32(2 * np.pi)
    return _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)


def _yarn_kept(rope: Rope, width: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        wave = rope.original_max_position_embeddings / (2 * math.pi * times)
        return width / 2 * math.log(wave, rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(np.arange(width // 2, dtype=np.float32), max(first, 0), min(last, width - 1))


def _ramp(values: Floats, start: float, stop: float) -> Floats:
    return np.asarray((values - start) / (stop - start or 1e-3), np.float32).clip(0, 1)
