"""A text of any length, as the windows that it is scored in."""

from collections.abc import Iterator

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.windows import Window, windows
from logitree_nodes.tensors.rows import decode_text
from logitree_nodes.text.boundary import PairEncoder


def text_windows(
    encoder: PairEncoder, card: Card, raw: bytes, size: int, stride: int
) -> Iterator[Window]:
    """0 stands for the default."""
    context, start_id = card.context, card.start_id
    if not 1 <= (size := size or context) <= context:
        raise InputError(f"window must be from 1 to this model's {context}, not {size}")
    if not 1 <= (stride := stride or size) <= size:
        raise InputError(f"stride must be from 1 to the window, {size}, not {stride}")
    if start_id is None:
        raise InputError("this model has no BOS or EOS for a text to start from")
    pieces = encoder.words.pieces(decode_text(raw, "text", limit=len(raw)))
    return windows(pieces, size, stride, start_id=start_id, restart=encoder.adds_bos)


def check_window(encoder: PairEncoder, card: Card, prompt: Ints, ids: Ints) -> None:
    """Before a call, whose refusal would name the window's row and not the text's."""
    if not rules.are_plain(prompt, [ids], card):
        encoder.check(ids)
        rules.check(prompt, ids, card.vocabulary, card.state_tokens)
