"""Weights of 8 bits, widened to float32 by their scales as they are read."""

import re
from typing import Annotated, Any

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint.files import typed
from logitree_nodes.models.checkpoint.tensors import EIGHT_BITS, FLOATS, Part, Tensor
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.node import ModelError

_METHODS = "fp8", "compressed-tensors", "fbgemm_fp8"
# For a runtime that rounds activations, keys and values to 8 bits too. We round none of them.
_OF_ACTIVATIONS = re.compile(r"(activation_scale|\.(input|output|k|v|kv|q|prob)_scale(_ub)?)$")

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Block = tuple[_Size, _Size]


class _Scheme(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    actorder: str | bool | None = None
    group_size: int | None = None
    block_structure: _Block | None = None


class _Group(msgspec.Struct):
    weights: _Scheme | None = None


class _Config(msgspec.Struct):
    quant_method: str = "an unnamed method"
    weight_block_size: _Block | None = None
    expert_dtype: str = "fp8"
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def schemes(self) -> list[_Scheme]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    def obstacle(self) -> str | None:
        if self.quant_method not in _METHODS:
            return self.quant_method
        if self.expert_dtype != "fp8":
            return f"experts in {self.expert_dtype}"
        if self.transform_config:
            return "a transform_config"
        if (self.sparsity_config or {}).get("format", "dense") != "dense":
            return "a sparsity_config"
        for scheme in self.schemes():
            if (scheme.type, scheme.num_bits) != ("float", 8):
                return f"{self.quant_method} in {scheme.type}{scheme.num_bits}"
            if not scheme.symmetric or scheme.actorder in (True, "group", "dynamic"):
                return "zero points or an actorder"
        return None


def scale_blocks(config: dict[str, Any]) -> list[_Block]:
    """The rows and columns that may share a scale. Any quantisation but FP8 is refused."""
    if not (fields := config.get("quantization_config")):
        return []
    own = typed(fields, _Config, "quantization_config")
    if obstacle := own.obstacle():
        raise ModelError(
            f"config.json has a quantization_config with {obstacle}, and logitree widens only "
            "plain FP8: use an unquantised or FP8 checkpoint"
        )
    blocks = [own.weight_block_size, *(x.block_structure for x in own.schemes())]
    blocks += [(1, x.group_size) for x in own.schemes() if x.group_size and x.group_size > 0]
    return [block for block in blocks if block]


def widened(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """Without the scales. A weight that has none stays as it is, and is refused if it is used."""
    if not config.get("quantization_config"):
        return tensors
    blocks = scale_blocks(config)
    result = {name: x for name, x in tensors.items() if not _OF_ACTIVATIONS.search(name)}
    for name, tensor in tensors.items():
        scales = [own for own in (f"{name}_scale_inv", f"{name}_scale") if own in result]
        if tensor.dtype in EIGHT_BITS and scales:  # Both multiply, whatever their names say.
            result[name] = _scaled(scales[0], tensor, result.pop(scales[0]), blocks)
    return result


def _scaled(name: str, weight: Tensor, scale: Tensor, blocks: list[_Block]) -> Tensor:
    if scale.dtype not in FLOATS | EIGHT_BITS:
        raise ModelError(f"{name} is stored as {scale.dtype}: use an unquantised checkpoint")
    counts = *scale.shape, *[1] * (len(weight.shape) - len(scale.shape))
    if not (spans := _spans(weight.shape, counts, blocks)):
        raise ModelError(
            f"{name} has shape {scale.shape}, which does not fit a weight of {weight.shape} by "
            "config.json's quantization_config: download the model again"
        )

    def read(part: Part) -> Floats:
        values, scales = weight.read(part), scale.whole().reshape(counts)
        for axis, (size, span) in enumerate(zip(weight.shape, spans, strict=True)):
            if span < size:
                scales = scales.take(np.arange(size)[part[axis]] // span, axis)
        values *= scales
        return values

    return Tensor("F32", weight.shape, read)


def _spans(
    shape: tuple[int, ...], counts: tuple[int, ...], blocks: list[_Block]
) -> tuple[int, ...] | None:
    """How many entries along each axis share a scale. The last block may be cut short."""
    plain = tuple(size if count == 1 else 1 for size, count in zip(shape, counts, strict=False))
    for spans in (plain, *((*plain[:-2], *block) for block in blocks)):
        if tuple(-(-size // span) for size, span in zip(shape, spans, strict=False)) == counts:
            return spans
    return None
