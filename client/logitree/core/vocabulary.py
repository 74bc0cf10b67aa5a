"""Calls to the vocabulary node."""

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


class Encoded(NamedTuple):
    ids: list[int]
    start_added: bool  # The first id is not in the text.


async def model_info(infer: Infer) -> ModelInfo:
    outputs = await infer("vocabulary", {"text": to_column([b""], object)}, ["card"])
    return msgspec.json.decode(outputs["card"][0, 0], type=ModelInfo)


async def tokenize(infer: Infer, text: bytes, *, add_start: bool) -> Encoded:
    inputs = {"text": to_column([text], object), "add_start": to_column([add_start], bool)}
    outputs = await infer("vocabulary", inputs, ["text_ids", "text_lengths", "start_added"])
    ids = outputs["text_ids"][0, : outputs["text_lengths"][0, 0]]
    return Encoded(ids.tolist(), bool(outputs["start_added"][0, 0]))


async def detokenize(infer: Infer, ids: Sequence[int] | NDArray[np.int64]) -> str:
    if not len(ids):
        return ""
    outputs = await infer("vocabulary", {"text_ids": np.array([ids], np.int64)}, ["text"])
    return str(outputs["text"][0, 0].decode())
