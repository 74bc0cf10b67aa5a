"""Calls to the nodes that turn texts into ids and back."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from logitree.core.call import to_column
from logitree.core.host import Infer


class ModelInfo(msgspec.Struct, frozen=True):
    """Those fields of the model's card that callers have a use for."""

    name: str
    context: int
    vocabulary: int
    precision: str
    bos_id: int | None
    eos_id: int | None
    end_ids: tuple[int, ...]
    chat_template: str | None
    special_tokens: dict[str, str]
    fingerprint: str = ""
    has_token_ends: bool = False  # Not the card's: an update keeps a repository's older configs.


class Encoded(NamedTuple):
    ids: list[int]
    start_added: bool  # The first id is not in the text.
    ends: list[int] | None = None  # The character of the text at which each token ends.


async def model_info(infer: Infer) -> ModelInfo:
    outputs = await infer("vocabulary", {"text": to_column([b""], object)}, ["card"])
    return msgspec.json.decode(outputs["card"][0, 0], type=ModelInfo)


async def tokenize(infer: Infer, text: bytes, *, add_start: bool, ends: bool = False) -> Encoded:
    inputs = {"text": to_column([text], object), "add_start": to_column([add_start], bool)}
    names = ["text_ids", "text_lengths", "start_added", *["token_ends"] * ends]
    outputs = await infer("vocabulary", inputs, names)
    length, added = outputs["text_lengths"][0, 0], bool(outputs["start_added"][0, 0])
    own_ends = outputs["token_ends"][0, :length].tolist() if ends else None
    return Encoded(outputs["text_ids"][0, :length].tolist(), added, own_ends)


async def split_pairs(
    infer: Infer, pairs: Sequence[tuple[str, str]], *, add_bos: bool | None
) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """The ids of each prompt and its continuation, by the boundary rule."""
    sides = "prompt", "continuation"
    inputs = {x: to_column([p[at].encode() for p in pairs], object) for at, x in enumerate(sides)}
    inputs["add_bos"] = to_column([-1 if add_bos is None else add_bos] * len(pairs), np.int8)
    names = [f"{side}_{name}" for side in sides for name in ("ids", "lengths")]
    outputs = await infer("tokenizer", inputs, names)

    def rows(side: str) -> list[NDArray[np.int64]]:
        ids, lengths = outputs[f"{side}_ids"], outputs[f"{side}_lengths"][:, 0].tolist()
        return [ids[row, :length] for row, length in enumerate(lengths)]

    return list(zip(*map(rows, sides), strict=True))


async def detokenize(infer: Infer, ids: Sequence[int] | NDArray[np.int64]) -> str:
    if not len(ids):
        return ""
    outputs = await infer("vocabulary", {"text_ids": np.asarray(ids, np.int64)[None]}, ["text"])
    return str(outputs["text"][0, 0].decode())
