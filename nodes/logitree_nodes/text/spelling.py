"""The text of a token where it stands, which is not always its text alone."""

import codecs
import json
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from logitree_nodes.text.byte_tokens import byte_fallback, byte_level
from logitree_nodes.text.tokenizer_file import name_of

_CONTEXT_TOKENS = 3  # A character has at most three bytes before its last one.


class Speller:
    """Works in bytes, since a token may hold only a part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_ids = set(tokenizer.get_added_tokens_decoder())
        decoder = json.loads(tokenizer.to_str())["decoder"] or {}
        stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in stages, "ByteFallback" in stages
        self._bytes = lru_cache(maxsize=1 << 16)(self._spell)

    def __call__(self, context: Sequence[int], ids: Sequence[int]) -> list[str]:
        """One text per id. A character belongs to the token that completes it."""
        tail = context[-_CONTEXT_TOKENS:]
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts, previous = [], None
        for token in (*tail, *ids):
            texts.append(utf8.decode(self._bytes(previous, token)))
            previous = token
        if texts:
            texts[-1] += utf8.decode(b"", final=True)
        return texts[len(tail) :]

    def label(self, previous: int | None, token: int) -> str:
        r"""One candidate's text, with the bytes of a partial character written as `\xf0`."""
        return self._bytes(previous, token).decode(errors="backslashreplace")

    def _spell(self, previous: int | None, token: int) -> bytes:
        if (name := name_of(self._tokenizer, token)) is None:
            return b""
        if self._byte_level:
            return name.encode() if token in self._added_ids else byte_level(name)
        if self._byte_fallback and (byte := byte_fallback(name)):
            return byte
        # What is left of any decoder's work, which is spaces, depends on one neighbour at most.
        before = []
        if previous is not None:
            before = [token if name_of(self._tokenizer, previous) is None else previous]
        known: str = self._tokenizer.decode(before, skip_special_tokens=False)
        both: str = self._tokenizer.decode([*before, token], skip_special_tokens=False)
        return both[len(known) :].encode()
