"""Tensors with one row per request, to and from Python lists."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from logitree_nodes.runtime.arrays import Array, Bools, Doubles, Ints
from logitree_nodes.runtime.node import InputError, Tensors, TensorTooLargeError
from logitree_nodes.runtime.turns import STEP_CELLS

_STEP_ROWS = 256
_ANY = "an output"

MAX_CELLS = 1 << 26
"""The most elements in a tensor that a node pads: many short rows and one long one add up."""

MAX_TEXT_BYTES = 8 << 20
"""It is far past any context, and tokenizing takes a hundred times a text's size."""


class naming_request:
    """Rule 7: a refusal says which request it is about. A generator would cost each row more."""

    def __init__(self, row: int) -> None:
        self._row = row

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: object, __: object) -> None:
        if isinstance(error, InputError):
            error.index = self._row


def check_cells(name: str, *shape: int) -> None:
    if math.prod(shape) > MAX_CELLS:
        raise TensorTooLargeError(
            f"{name} as a padded tensor of shape {list(shape)}, and the limit is {MAX_CELLS} "
            "elements, between an ensemble's steps too: send fewer or shorter rows, or ask for "
            "less of each"
        )


def require(inputs: Tensors, *names: str) -> None:
    """For a node with several uses, whose config cannot say which inputs go together."""
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"the input {missing[0]!r} is missing: send {' and '.join(names)}")


def blocks(rows: int, width: int) -> list[slice]:
    """Rows of this many cells, cut into as many as one step may go through."""
    size = min(max(STEP_CELLS // max(width, 1), 1), _STEP_ROWS)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def column(inputs: Tensors, name: str, default: Any, rows: int) -> list[Any]:
    """An optional [B,1] tensor, as one value per row."""
    return inputs[name][:, 0].tolist() if name in inputs else [default] * rows


def columns(inputs: Tensors, rows: int, **defaults: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*(column(inputs, name, x, rows) for name, x in defaults.items()), strict=True)


def to_column(values: Sequence[Any], dtype: DTypeLike) -> Array:
    return np.array(values, dtype=dtype).reshape(-1, 1)


def pad_side(side: str, rows: Sequence[Sequence[int] | Ints]) -> Tensors:
    ids = pad(rows, name=f"{side}_ids")
    return {f"{side}_ids": ids, f"{side}_lengths": to_column([*map(len, rows)], np.int64)}


def as_ids(array: Array) -> Ints:
    """The engine reads ids as bytes, and an edited config may declare narrower ones."""
    return array.astype(np.int64, casting="same_kind", copy=False)


def unpad(inputs: Tensors, side: str, row: int) -> Ints:
    """One row of `{side}_ids`, cut to `{side}_lengths` if that was sent."""
    ids: Ints = inputs[f"{side}_ids"][row]
    if (lengths := inputs.get(f"{side}_lengths")) is None:
        return ids
    if not 0 <= (length := lengths[row, 0]) <= len(ids):
        raise InputError(f"{side}_lengths is {length}, but {side}_ids has {len(ids)} columns")
    return ids[:length]


def read_spans(inputs: Tensors, name: str, row: int, length: int) -> Ints | None:
    """The part numbers of a row's first tokens, if any is isolated. Those left out are plain."""
    if name not in inputs or not (spans := inputs[name][row, :length]).any():
        return None
    if spans.min() < 0:
        raise InputError(f"{name} must be 0 for a plain token, and above 0 for an isolated one")
    return np.asarray(spans)


def read_mask(inputs: Tensors) -> Bools:
    """Which of `input_ids` count: all, unless `attention_mask` says otherwise."""
    shape = inputs["input_ids"].shape
    mask = inputs.get("attention_mask", np.ones(shape, np.int64))
    if mask.shape != shape:
        raise InputError(f"attention_mask must have the shape of input_ids, {list(shape)}")
    if not shape[1] or mask.min() < 0 or mask.max() > 1:
        raise InputError("attention_mask must have at least one column, and hold only 0 and 1")
    return mask.astype(bool)


def pad(rows: Sequence[Sequence[int] | Ints], filler: int = -1, name: str = _ANY) -> Ints:
    if len(rows) > 1 and all(row is rows[0] for row in rows):  # As the prompt of many choices.
        check_cells(name, *(shape := (len(rows), max(1, len(rows[0])))))
        return np.broadcast_to(pad(rows[:1], filler), shape)
    return pad_with(rows, filler, np.int64, name)


def pad_numbers(rows: Sequence[Doubles]) -> Doubles:
    return pad_with(rows, np.nan, np.float64)


def pad_with(
    rows: Sequence[Sequence[Any] | Array], filler: object, dtype: DTypeLike, name: str = _ANY
) -> Array:
    shape = len(rows), max(1, *(lengths := list(map(len, rows))))
    check_cells(name, *shape)
    (padded := np.empty(shape, dtype)).fill(filler)
    for at in compress(count(), lengths):  # What nobody has asked for is empty in every row.
        padded[at, : lengths[at]] = rows[at]
    return padded


def decode_text(raw: bytes, name: str, limit: int = MAX_TEXT_BYTES) -> str:
    if len(raw) > limit:
        raise InputError(f"{name} has {len(raw)} bytes, and the limit is {limit}")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not valid UTF-8 at byte {error.start}") from None
