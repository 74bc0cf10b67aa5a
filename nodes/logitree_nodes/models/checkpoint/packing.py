"""How each quantiser stores a weight's codes, its scales and its zero points."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logitree_nodes.models.checkpoint.tensors import Tensor
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.node import ModelError

_AWQ_ORDER = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # Where each of eight neighbours lies in its word.
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


class Codes(NamedTuple):
    """A weight is (code - zero) * scale. All have the axes [outputs, inputs or their groups]."""

    name: str  # Of the scales.
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    groups: Tensor | None = None  # Each input's, unless they are in order.


def awq(module: str, tensors: dict[str, Tensor]) -> Codes:
    """Takes the module's tensors away, as the others do."""
    words, zeros, scales = _take(tensors, module, "qweight", "qzeros", "scales")

    def codes(packed: Tensor) -> Tensor:
        height, width = packed.shape[0], 8 * packed.shape[1]
        order = (np.arange(0, width, 8)[:, None] + _AWQ_ORDER).ravel()
        return _lazy((width, height), lambda: _unpacked(packed.stored(), 4, width)[:, order].T)

    return Codes(f"{module}scales", codes(words), transposed(scales), codes(zeros))


def gptq(module: str, tensors: dict[str, Tensor], *, less_one: bool) -> Codes:
    """Its first format stores each zero point `less_one`."""
    words, zeros, scales = _take(tensors, module, "qweight", "qzeros", "scales")
    groups, outputs = scales.shape
    bits = max(32 * zeros.shape[1] // outputs, 1)
    inputs = 32 * words.shape[0] // bits
    codes = _lazy((outputs, inputs), lambda: _unpacked(words.stored().T, bits, inputs))

    def points() -> Array:
        if less_one and not 32 % bits:  # From the whole word at once, so a 0 has borrowed.
            ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
            return _unpacked(zeros.stored().view(np.uint32) + ones, bits, outputs).T
        return np.asarray((_unpacked(zeros.stored(), bits, outputs).T + less_one) % (1 << bits))

    order = tensors.pop(f"{module}g_idx", None)
    return Codes(
        f"{module}scales", codes, transposed(scales), _lazy((outputs, groups), points), order
    )


def compressed(
    name: str, scale: str, tensors: dict[str, Tensor], schemes: Sequence[tuple[str, int]]
) -> Codes:
    """Also any other FP8. `schemes` are the types and bits that the checkpoint has."""
    stem = name.removesuffix("_packed")
    codes, scales = _take(tensors, "", name, scale)
    zeros, order, shape, divisor = (
        tensors.pop(f"{stem}_{x}", None) for x in ("zero_point", "g_idx", "shape", "global_scale")
    )
    if scales.dtype == "U8":  # Powers of two.
        exponents = scales
        scales = _lazy(scales.shape, lambda: np.ldexp(1.0, exponents.stored().astype(int) - 127))
    if divisor:
        local = scales
        scales = _lazy(scales.shape, lambda: local.whole() / divisor.whole())
    if stem == name:
        return Codes(scale, codes, scales, zeros, order)
    if codes.dtype == "U8":
        return Codes(scale, _fp4(codes), scales)
    bits, inputs = _bits(name, codes, shape, [bits for kind, bits in schemes if kind == "int"])
    if zeros and zeros.dtype == "I32":
        zeros = transposed(_signed(transposed(zeros), bits, scales.shape[-2]))
    return Codes(scale, _signed(codes, bits, inputs), scales, zeros, order)


def transposed(tensor: Tensor) -> Tensor:
    def view(part: tuple[slice, ...]) -> Array:
        return tensor.stored().T[part]

    return Tensor(tensor.dtype, tensor.shape[::-1], lambda part: view(part).astype("f4"), view)


def _bits(name: str, words: Tensor, shape: Tensor | None, known: list[int]) -> tuple[int, int]:
    """And the count of inputs. Of a file that is not here, no shape can be read."""
    inputs = int(shape.stored()[-1]) if shape and shape.view else None
    for bits in known:
        if inputs is None or -(-inputs * bits // 32) == words.shape[-1]:
            return bits, inputs or 32 * words.shape[-1] // bits
    raise ModelError(f"{name} does not have the bits that config.json's quantization_config gives")


def _signed(words: Tensor, bits: int, count: int) -> Tensor:
    middle = np.float32(1 << bits - 1)
    return _lazy(
        (*words.shape[:-1], count), lambda: _unpacked(words.stored(), bits, count) - middle
    )


def _fp4(pairs: Tensor) -> Tensor:
    values, count = np.concatenate([_FP4, -_FP4]), 2 * pairs.shape[-1]
    return _lazy((*pairs.shape[:-1], count), lambda: values[_unpacked(pairs.stored(), 4, count)])


def _unpacked(words: Array, bits: int, count: int) -> Array:
    """Each row is one run of bits, lowest first."""
    octets, starts = np.ascontiguousarray(words).view(np.uint8), np.arange(count) * bits
    found = octets.take(starts // 8, -1).astype(np.uint16)
    if 8 % bits:
        found |= octets.take(starts // 8 + 1, -1, mode="clip").astype(np.uint16) << 8
    return np.asarray(found >> (starts % 8).astype(np.uint16) & (1 << bits) - 1)


def _lazy(shape: tuple[int, ...], whole: Callable[[], Array]) -> Tensor:
    return Tensor("F32", shape, lambda part: whole()[part].astype(np.float32))


def _take(tensors: dict[str, Tensor], module: str, *names: str) -> list[Tensor]:
    for name in names:
        if module + name not in tensors:
            raise ModelError(f"the checkpoint has no tensor {module}{name}")
    return [tensors.pop(module + name) for name in names]
