"""Rows as a trainer pads them, as the plain ones that they stand for."""

import numpy as np

from logitree_nodes.runtime.arrays import Bools, Ints
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.tensors.rows import naming_request, unpad


def without_padding(inputs: Tensors) -> tuple[Tensors, Bools]:
    """A prompt loses the ids that `prompt_mask` leaves out, and a continuation all after its last
    scored id. Also tells which rows have nothing to score. Those become dry runs of any ids."""
    is_empty = np.zeros(len(inputs["continuation_ids"]), bool)
    if "prompt_mask" in inputs:
        inputs = inputs | _prompts(inputs)
    if "continuation_mask" not in inputs or inputs["continuation_mask"].all():
        return inputs, is_empty
    ids, given = inputs["continuation_ids"], inputs["continuation_mask"]
    mask, lengths = np.ones(ids.shape, np.int64), _lengths(inputs, "continuation")
    mask[:, : given.shape[1]] = given[:, : ids.shape[1]]
    numbers = np.arange(1, ids.shape[1] + 1)
    ends = ((mask != 0) * (numbers <= lengths) * numbers).max(axis=1, keepdims=True, initial=0)
    reads_on = inputs.get("word_correction", 0)  # To the row after the last word.
    is_empty = (ends == 0) & (lengths > 0)
    inputs = inputs | {"continuation_lengths": np.minimum(ends + reads_on, lengths)}
    if is_empty.any():
        stand_ins = {"prompt_ids": 0, "continuation_ids": 0, "continuation_mask": 1}
        stand_ins |= {"prompt_lengths": 1, "continuation_lengths": 1, "dry_run": True}
        own = {"dry_run": np.array(False), "prompt_lengths": _lengths(inputs, "prompt")} | inputs
        inputs |= {name: np.where(is_empty, x, own[name]) for name, x in stand_ins.items()}
    return inputs, is_empty[:, 0]


def _prompts(inputs: Tensors) -> Tensors:
    ids, mask = inputs["prompt_ids"], inputs["prompt_mask"]
    if mask.shape != ids.shape or mask.min(initial=0) < 0 or mask.max(initial=0) > 1:
        raise InputError(
            f"prompt_mask must have the shape of prompt_ids, {list(ids.shape)}, and only 0 and 1"
        )
    if "prompt_spans" in inputs and (inputs["prompt_spans"].any(axis=1) > mask.all(axis=1)).any():
        raise InputError("send prompt_mask or prompt_spans for a row, not both")
    columns, packed = np.arange(ids.shape[1]), np.zeros_like(ids)
    kept = (mask > 0) & (columns < _lengths(inputs, "prompt"))
    packed[columns < (lengths := kept.sum(axis=1, keepdims=True))] = ids[kept]
    return {"prompt_ids": packed, "prompt_lengths": lengths}


def _lengths(inputs: Tensors, side: str) -> Ints:
    count, width = inputs[f"{side}_ids"].shape
    lengths: Ints = inputs.get(f"{side}_lengths", np.full((count, 1), width))
    for row in np.flatnonzero((lengths < 0) | (lengths > width))[:1].tolist():
        with naming_request(row):
            unpad(inputs, side, row)  # Which says what is wrong.
    return lengths
