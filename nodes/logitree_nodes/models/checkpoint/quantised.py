"""Quantised weights, widened to float32 by their scales as they are read."""

import re
from typing import Annotated, Any

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint import packing
from logitree_nodes.models.checkpoint.files import typed
from logitree_nodes.models.checkpoint.tensors import EIGHT_BITS, FLOATS, Part, Tensor
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.node import ModelError

_METHODS = "awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq"
_LAYOUTS = {
    "awq": ("gemm",),
    "gptq": ("gptq", "gptq_v2"),
    "compressed-tensors": (
        *("dense", "mixed-precision", "mxfp8-quantized"),
        *(f"{x}-quantized" for x in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack")),
    ),
}
# For a runtime that rounds activations, keys and values too. We round none of them.
_OF_ACTIVATIONS = re.compile(
    r"(activation_scale|\.(input|output|k|v|kv|q|prob)_(scale(_ub)?|zero_point|global_scale))$"
)
_Size = Annotated[int, msgspec.Meta(gt=0)]
_Block = tuple[_Size, _Size]


class _Scheme(msgspec.Struct):
    type: str = "int"
    num_bits: _Size = 8
    group_size: int | None = None
    block_structure: _Block | None = None


class _Group(msgspec.Struct):
    weights: _Scheme | None = None
    format: str | None = None


class Quantisation(msgspec.Struct):
    quant_method: str = "an unnamed method"
    weight_block_size: _Block | None = None
    expert_dtype: str = "fp8"
    # AWQ's and GPTQ's.
    group_size: int | None = None
    version: Any = None
    checkpoint_format: str | None = None
    format: str | None = None
    # Those of compressed-tensors.
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    @property
    def schemes(self) -> list[_Scheme]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    @property
    def layout(self) -> str | None:
        own = self.version if self.quant_method == "awq" else None
        own = own or self.checkpoint_format or self.format
        return str(own).lower() if own else None

    @property
    def blocks(self) -> list[_Block]:
        """The rows and columns that may share a scale."""
        blocks = [self.weight_block_size, *(x.block_structure for x in self.schemes)]
        sizes = self.group_size, *(x.group_size for x in self.schemes)
        return [*filter(None, blocks), *((1, size) for size in sizes if size and size > 0)]

    def obstacle(self) -> str | None:
        if self.quant_method not in _METHODS:
            return self.quant_method
        for layout in filter(None, [self.layout, *(x.format for x in self.config_groups.values())]):
            if layout not in _LAYOUTS.get(self.quant_method, [layout]):
                return f"{self.quant_method} in the layout {layout}"
        if self.expert_dtype != "fp8":
            return f"experts in {self.expert_dtype}"
        if self.transform_config:
            return "a transform_config"
        if (self.sparsity_config or {}).get("format", "dense") != "dense":
            return "a sparsity_config"
        return None


def quantisation(config: dict[str, Any]) -> Quantisation | None:
    """Raises for one that cannot be widened."""
    if not (fields := config.get("quantization_config")):
        return None
    own = typed(fields, Quantisation, "quantization_config")
    if obstacle := own.obstacle():
        raise ModelError(
            f"config.json has a quantization_config with {obstacle}, which logitree cannot widen: "
            "use an unquantised checkpoint, or one in FP8, AWQ, GPTQ, compressed-tensors or GGUF"
        )
    return own


def widened(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """Without the scales. A weight that has none stays as it is, and is refused if it is used."""
    if not (how := quantisation(config)):
        return tensors
    result = {name: x for name, x in tensors.items() if not _OF_ACTIVATIONS.search(name)}
    for name, tensor in tensors.items():
        stem = name.removesuffix("_packed")
        scales = [own for own in (f"{stem}_scale_inv", f"{stem}_scale") if own in result]
        if name.endswith(".qweight"):
            stem, codes = name.replace(".qweight", ".weight"), _of_module(name, result, how)
        elif scales and (stem != name or tensor.dtype in (*EIGHT_BITS, "I8")):
            bits = [(x.type, x.num_bits) for x in how.schemes]
            codes = packing.compressed(name, scales[0], result, bits)  # Both names multiply.
        else:
            continue
        result[stem] = _scaled(codes, how.blocks)
        if config.get("model_type") == "gpt2" and name.endswith(".qweight"):
            result[stem] = packing.transposed(result[stem])
    for name in [name for name in result if name.endswith(".mlp.act.scales")]:
        downs = (name.replace("act.scales", f"{x}.weight") for x in ("dense_4h_to_h", "fc_out"))
        if not (down := next(filter(result.__contains__, downs), None)):
            raise ModelError(f"logitree does not know which weight {name} belongs to")
        result[down] = _divided(result[down], result.pop(name))
    return result


def _divided(weight: Tensor, scales: Tensor) -> Tensor:
    """AWQ divides some families' activations by what it has multiplied the next weight with."""
    return Tensor("F32", weight.shape, lambda part: weight.read(part) / scales.read(part[-1:]))


def _of_module(name: str, tensors: dict[str, Tensor], how: Quantisation) -> packing.Codes:
    module = name.removesuffix("qweight")
    if how.quant_method == "awq":
        return packing.awq(module, tensors)
    return packing.gptq(module, tensors, less_one=how.layout != "gptq_v2")


def _scaled(codes: packing.Codes, blocks: list[_Block]) -> Tensor:
    name, weight, scale, zeros, groups = codes
    if scale.dtype not in FLOATS | EIGHT_BITS:
        raise ModelError(f"{name} is stored as {scale.dtype}: use an unquantised checkpoint")
    counts = *scale.shape, *[1] * (len(weight.shape) - len(scale.shape))
    even = (1, -(-weight.shape[-1] // counts[-1]))  # A module may have a group size of its own.
    fitting = [*blocks, even] if zeros or groups else blocks
    if not (spans := _spans(weight.shape, counts, fitting)):
        raise ModelError(
            f"{name} has shape {scale.shape}, which does not fit a weight of {weight.shape} by "
            "config.json's quantization_config: download the model again"
        )

    def spread(each: Tensor, part: Part) -> Floats:
        values = each.whole().reshape(counts)
        for axis, (size, span) in enumerate(zip(weight.shape, spans, strict=True)):
            if groups and axis == len(spans) - 1:
                values = values.take(groups.stored()[part[axis]], axis)
            elif span < size:
                values = values.take(np.arange(size)[part[axis]] // span, axis)
        return values

    def read(part: Part) -> Floats:
        values = weight.read(part)
        if zeros:
            values -= spread(zeros, part)
        values *= spread(scale, part)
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
