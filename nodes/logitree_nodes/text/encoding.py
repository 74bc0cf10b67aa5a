"""Encodes a text piece by piece, and its endings without encoding it again.

The library takes a whole text in one call, and a hundred times its size in memory. But a token
depends only on the text near it. So more text is encoded with the last few tokens before it, and
the two encodings are joined where they agree.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer
from tokenizers.models import BPE, Unigram

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps

Tokens = Ints
"""[tokens, 3]: each one's id, and the characters of the text at which it starts and ends."""

ID, START, END = range(3)
NO_TOKENS: Tokens = np.zeros((0, 3), np.int64)

PIECE = 1 << 15  # In characters.
OPEN = 1024  # So many tokens before a join are kept at hand.

_LONGEST_RUN = 1 << 15  # A longer word, or run of white space, may have a join inside it.
WORD_END = re.compile(r" (?<=\S )")  # With the space first, it is found faster.
_BACK, _AGREEING = 48, 8
_WORTH_RELEASING = 256  # In characters.
# How many tokens back to start, and what to put first. A line break takes the dummy space, which
# would shift every token of an endless word.
_TRIES = (_BACK, ""), (_BACK, "\n"), (256, ""), (OPEN, ""), (OPEN, "\n")


class Prefix(NamedTuple):
    """An encoded text that more text will follow."""

    text: str = ""
    settled: Tokens = NO_TOKENS
    held: Tokens = NO_TOKENS  # The rest.
    join: int = 0  # Where its last word begins, whose tokens depend on what follows.


_NO_PREFIX = Prefix()


def encode(tokenizer: Tokenizer, ending: str, prefix: Prefix = _NO_PREFIX) -> Steps[Tokens]:
    """The tokens of a text, or those of a prefix and its ending that follow the settled ones."""
    if prefix is _NO_PREFIX and len(ending) <= PIECE:  # Most texts, which need none of the rest.
        yield
        return tokens_of(tokenizer, ending)
    found = []
    for piece in pieces(tokenizer, ending, prefix):
        found.append(piece)
        yield
    return np.concatenate(found)


def prefix_of(tokenizer: Tokenizer, text: str) -> Steps[Prefix]:
    tokens, solid = (yield from encode(tokenizer, text)), text.rstrip()
    # BPE's tokens are right if each pair of neighbours is. Other models weigh a whole word.
    join = len(solid) - 1 if isinstance(tokenizer.model, BPE) else solid.rfind(" ")
    join = max(join, len(text) - _LONGEST_RUN, 0)
    count = max(tokens[:, START].searchsorted(join) - OPEN, 0)
    return Prefix(text, tokens[:count], tokens[count:], join)


def pieces(tokenizer: Tokenizer, ending: str, prefix: Prefix = _NO_PREFIX) -> Iterator[Tokens]:
    text, settled, held, join = prefix
    stop, is_whole = 0, not len(settled)

    def from_character(start: int, guard: str = "") -> Tokens:
        own = text[start:] + ending[max(start - len(text), 0) : stop]
        return tokens_of(tokenizer, guard + own, start - len(guard))

    while True:
        # At least as much as is encoded again, so that the work stays linear if tokens are huge.
        again = len(text) + stop - (held[-_BACK:][0, START] if len(held) else 0)
        word_end = WORD_END.search(ending, stop := stop + max(PIECE, again), stop + _LONGEST_RUN)
        stop = word_end.start() if word_end else stop + _LONGEST_RUN
        held = _extended(held, join, from_character, is_whole=is_whole)
        if stop >= len(ending):
            yield held
            return
        yield held[:-OPEN]
        is_whole, held, join = is_whole and len(held) <= OPEN, held[-OPEN:], len(text) + stop


def _extended(held: Tokens, join: int, encode: Callable[..., Tokens], *, is_whole: bool) -> Tokens:
    """The held tokens, as far as new ones do not take over. `is_whole` if they start the text."""
    before = int(held[:, START].searchsorted(join))
    for back, guard in _TRIES:
        if is_whole and back >= before:
            return encode(0)
        fresh = encode(held[at := max(before - back, 0), START], guard)
        ours, theirs = _cut(held, fresh, held[(3 * at + before) // 4, START])
        if np.array_equal(held[ours : ours + _AGREEING], fresh[theirs : theirs + _AGREEING]):
            return np.concatenate([held[:ours], fresh[theirs:]])
    # As within a long word, whose equally likely tokens Unigram orders by where the word starts.
    ours, theirs = _cut(held, fresh, join if join in fresh[:, START] else held[at, START])
    return np.concatenate([held[:ours], fresh[theirs:]])


def _cut(ours: Tokens, theirs: Tokens, place: int) -> tuple[int, int]:
    return int(ours[:, START].searchsorted(place)), int(theirs[:, START].searchsorted(place))


def encoded(tokenizer: Tokenizer, text: str) -> Encoding:
    """The batch methods release the interpreter, which for a word costs more than it gives."""
    try:
        if len(text) < _WORTH_RELEASING:
            return tokenizer.encode(text)
        return tokenizer.encode_batch([text])[0]
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"this model's tokenizer cannot encode the text: {error}") from None


def tokens_of(tokenizer: Tokenizer, text: str, origin: int = 0) -> Tokens:
    encoding = encoded(tokenizer, text)
    tokens = np.empty((len(encoding), 3), np.int64)
    tokens[:, ID] = encoding.ids
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(tokens))
    tokens[:, START:] = offsets.reshape(-1, 2)
    if isinstance(tokenizer.model, Unigram):
        _place_bytes(tokens, text)
    if origin:
        tokens[:, START:] += origin
    return tokens


def _place_bytes(tokens: Tokens, text: str) -> None:
    """Unigram gives each byte of a run of unknown characters the place of the whole run."""
    differs = (tokens[1:, START:] != tokens[:-1, START:]).any(axis=1)
    bounds = np.flatnonzero(np.concatenate([[True], differs, [True]]))
    for run in np.flatnonzero(np.diff(bounds) > 1):
        own = tokens[bounds[run] : bounds[run + 1]]
        _, start, end = own[0]
        if len(raw := np.frombuffer(text[start:end].encode(), np.uint8)) == len(own):
            own[:, END] = start + np.cumsum(raw >> 6 != 0b10)  # All but continuation bytes count.
            own[:, START] = own[:, END] - 1
