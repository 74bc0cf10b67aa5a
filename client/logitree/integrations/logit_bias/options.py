"""The options as tokens in their context, and the places where a prompt may be extended."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

_CONTEXT_CHARACTERS = 256  # Far more of the prompt than can change how an option is encoded.


@dataclass(frozen=True)
class Option:
    index: int
    ids: tuple[int, ...]
    texts: dict[int, str]  # Of its first n ids, for each n that ends on a whole character.

    def next_stop(self, after: int) -> int:
        return min((count for count in self.texts if count > after), default=after)


class Options:
    """`tokenizer` is one of `tokenizers`, transformers or tiktoken."""

    def __init__(self, tokenizer: Any, context: str, choices: Sequence[str]) -> None:
        self._tokenizer, context = tokenizer, context[-_CONTEXT_CHARACTERS:]
        alone, joined = self._encode(context), [self._encode(context + c) for c in choices]
        self._start = shared_length([alone, *joined])
        whole = self._decode(alone)
        while not whole.startswith(base := self._decode(alone[: self._start])):
            self._start -= 1
        # The end of the prompt that merges with some option is taken off it, and generated.
        self.overlap = whole[len(base) :]
        self._context = context.removesuffix(self.overlap)
        first_of: dict[tuple[int, ...], Option] = {}
        for index, ids in enumerate(joined):
            if len(ids) == self._start:
                raise ValueError(f"choices[{index}] has no tokens")
            texts = [self._decode(ids[:end]) for end in range(self._start, len(ids) + 1)]
            stops = {n: t[len(base) :] for n, t in enumerate(texts) if texts[-1].startswith(t)}
            first_of.setdefault(ids, Option(index, ids[self._start :], {0: ""} | stops))
        self.distinct = list(first_of.values())

    def ids_of(self, text: str) -> tuple[int, ...]:
        """Of a text that stands where the options do."""
        return self._encode(self._context + text)[self._start :]

    def _encode(self, text: str) -> tuple[int, ...]:
        if _is_tiktoken(self._tokenizer):
            return tuple(self._tokenizer.encode_ordinary(text))
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        return tuple(getattr(encoded, "ids", encoded))

    def _decode(self, ids: Sequence[int]) -> str:
        keep = {} if _is_tiktoken(self._tokenizer) else {"skip_special_tokens": False}
        return str(self._tokenizer.decode(list(ids), **keep)) if ids else ""


def plain(tokenizer: Any) -> Any:
    """A tokenizer that neither pads nor cuts. The caller's own is left as it is."""
    if getattr(tokenizer, "padding", None) or getattr(tokenizer, "truncation", None):
        tokenizer = deepcopy(tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
    return tokenizer


def _is_tiktoken(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "encode_ordinary")


def shared_length(sequences: Sequence[tuple[int, ...]]) -> int:
    return len(commonprefix(sequences))
