"""A token's text and its place, for every route.

The texts of some tokens always join to one text, and a token starts where those before it end. A
character belongs to the token that completes it.
"""

import codecs
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.byte_tokens import byte_fallback, byte_level
from logitree_nodes.text.encoding import END, START, Tokens
from logitree_nodes.text.incremental import IncrementalDetokenizer, pushed
from logitree_nodes.text.names import Names

CONTEXT_TOKENS = 3  # A character has at most three bytes before its last one.

_STEP_TOKENS = 2048
_SIMPLE = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Sequence", "Strip"}


def ends_in_source(tokens: Tokens, length: int) -> Ints:
    """Where each token ends in the text that was encoded. What no token covers goes to the next."""
    ends = np.empty(len(tokens), np.int64)
    ends[:-1], ends[-1:] = np.minimum(tokens[:-1, END], tokens[1:, START]), length
    return np.maximum.accumulate(ends)


def as_in_source(texts: list[str], source: str, ends: Ints) -> list[str]:
    """Ids cannot tell of a dummy space, of white space that a marker swallowed, or of an added
    letter that has a byte's id. Then the texts are the source's.

    Any other difference is the normaliser's doing, and shows.
    """
    if (whole := "".join(texts)) == source:
        return texts
    is_garbled = whole.count("\ufffd") > source.count("\ufffd")
    if not is_garbled and "".join(whole.split()) != "".join(source.split()):
        return texts
    return [source[start:end] for start, end in pairwise([0, *ends.tolist()])]


class Speller:
    """Works in bytes, since a token may hold only a part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._names = tokenizer, Names(tokenizer)
        self._bytes = lru_cache(maxsize=1 << 16)(self._spell)
        # Most decoders ask of a token's neighbour only whether there is one.
        self._is_simple = self._names.decoders <= _SIMPLE and bool(self._names.decoders)
        self._later = lru_cache(maxsize=1 << 18)(lambda token: self._spell(token, token))

    def in_ascii(self, context: Sequence[int], ids: Sequence[int]) -> list[bytes] | None:
        """As `texts` and far faster, if no character near them has several bytes."""
        if not (self._is_simple and context and len(ids) <= _STEP_TOKENS):
            return None
        pieces = list(map(self._later, ids))
        before = self._later(context[-1])
        return pieces if before and b"".join([before, *pieces]).isascii() else None

    def texts(self, context: Sequence[int], ids: Sequence[int]) -> Steps[list[str]]:
        """Each id's text where it stands, which is not always its text alone."""
        tail = context[-CONTEXT_TOKENS:]
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts, previous = list[str](), None
        for token in (*tail, *ids):
            texts.append(utf8.decode(self._piece(previous, token)))
            previous = token
            if not len(texts) % _STEP_TOKENS:
                yield
        if texts:
            texts[-1] += utf8.decode(b"", final=True)
        return texts[len(tail) :]

    def shares(self, text: str, context: Sequence[int], ids: Sequence[int]) -> Steps[list[str]]:
        """Of a text that a stream held back over these ids. One that is not valid is the last's."""
        texts = yield from self.texts(context, ids)
        return texts if "".join(texts) == text else [""] * (len(ids) - 1) + [text]

    def text(self, ids: Ints) -> Steps[str]:
        """With the special tokens, and without the ids that have no name."""
        stream = IncrementalDetokenizer(self._tokenizer)
        return (yield from pushed(stream, ids)) + stream.flush()

    def label(self, previous: int | None, token: int) -> str:
        r"""One candidate's text, with the bytes of a partial character written as `\xf0`."""
        return self._piece(previous, token).decode(errors="backslashreplace")

    def _piece(self, previous: int | None, token: int) -> bytes:
        is_later = self._is_simple and previous is not None
        return self._later(token) if is_later else self._bytes(previous, token)

    def _spell(self, previous: int | None, token: int) -> bytes:
        if (name := self._names(token)) is None:
            return b""
        if "ByteLevel" in self._names.decoders:
            return byte_level(name)
        if "ByteFallback" in self._names.decoders and (byte := byte_fallback(name)):
            return byte
        # What is left of any decoder's work, which is spaces, depends on one neighbour at most.
        before = []
        if previous is not None:
            before = [token if self._names(previous) is None else previous]
        return self._names.decode([*before, token])[len(self._names.decode(before)) :].encode()
