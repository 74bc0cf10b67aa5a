"""The ids of a text, from those of its words, where a tokenizer is sure to give the same.

The library takes microseconds for a token, which is longer than a small model on a GPU does. But
with most tokenizers a word, with the white space before it, has the same ids wherever it stands.
Here a list of numbers is a string of those code points, which Python joins the fastest.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text import encoding
from logitree_nodes.text.encoding import ID, PIECE
from logitree_nodes.text.spelling import ends_in_source
from logitree_nodes.text.word_ends import is_byte_level, joining_characters

GUARD = "a"
"""Stands for the word before a text, which would otherwise get a dummy space."""

_MOST_WORDS, _LONGEST_WORD = 1 << 17, 32  # About 25 MB.
_STEP, _LEAST_START = 1 << 12, 200  # In characters.
_OPEN = chr(0x10FFFF)  # Follows the numbers of a piece that may not have ended its word.


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, joining = tokenizer, joining_characters(tokenizer)
        self.is_sure = joining is not None
        self._solid = re.compile(f"[^\\s{re.escape(joining or '')}]")
        self._word_end = re.compile(f" (?<={self._solid.pattern} )")  # The space first, for speed.
        self.guard_length = len(self._encoded(GUARD)) if self.is_sure else 0
        self._is_guarded = not is_byte_level(tokenizer)
        self._first = _Known(self._encoded)
        self._ids = _Known(self._of_word)
        self._sizes = _Known(lambda word: self._marked(self._sizes_after_guard(word), word))

    def pieces(self, text: str) -> Iterator[Ints]:
        """Of any text and with any tokenizer, so that a long one holds up no other."""
        if not (self.is_sure and (cuts := self._cuts(text))):
            return (piece[:, ID] for piece in encoding.pieces(self._tokenizer, text))
        own = (text[start:stop] for start, stop in pairwise(cuts))
        return (numbers(self.following(x) if at else self.starting(x)) for at, x in enumerate(own))

    def ids(self, text: str) -> Steps[Ints]:
        if self.is_sure and len(text) <= 2 * _STEP:
            return numbers(self.starting(text))
        found = []
        for piece in self.pieces(text):
            found.append(piece)
            yield
        return np.concatenate(found)

    def parts_them(self, text: str, following: str) -> bool:
        """Whether a word ends between the two, and the second is short enough for one step."""
        fits = self.is_sure and len(following) <= 2 * _STEP
        return fits and following[:1] == " " and bool(self._solid.match(text[-1:]))

    def last_word(self, text: str) -> int:
        """Where the one before it ends, or 0."""
        start = max(len(text) - 4 * _LONGEST_WORD, 0)
        ends = [x.start() for x in self._word_end.finditer(text, start)] if self.is_sure else []
        return ends[-1] if ends else 0

    def starting(self, text: str) -> str:
        if not (end := self._word_end.search(text)):
            return self._first[text]
        return self._first[text[: end.start()]] + self.following(text[end.start() :])

    def following(self, text: str) -> str:
        """Of a text that starts at a word's end."""
        return self._joined(self._ids, text)

    def sizes(self, text: str) -> str:
        """The characters of each token, of a text that is `following` and needs no normalising."""
        return self._joined(self._sizes, text)

    def _joined(self, known: "_Known", text: str) -> str:
        """Nearly every space ends a word, and cutting at all of them is four times as fast."""
        found = "".join(map(known.__getitem__, text[1:].split(" "))).removesuffix(_OPEN)
        if _OPEN in found:
            found = "".join(map(known.__getitem__, self._word_end.split(text[1:])))
        return found.removesuffix(_OPEN)

    def _marked(self, found: str, word: str) -> str:
        return found if self._solid.match(word[-1:]) else found + _OPEN

    def _of_word(self, word: str) -> str:
        """A byte-level tokenizer has no dummy space, so a guard would only take time."""
        found = self._after_guard(word) if self._is_guarded else self._encoded(f" {word}")
        return self._marked(found, word)

    def _after_guard(self, word: str) -> str:
        return self._encoded(f"{GUARD} {word}")[self.guard_length :]

    def _sizes_after_guard(self, word: str) -> str:
        tokens = encoding.tokens_of(self._tokenizer, text := f"{GUARD} {word}")
        ends = ends_in_source(tokens, len(text))[self.guard_length - 1 :].tolist()
        return "".join([chr(end - start) for start, end in pairwise(ends)])

    def _encoded(self, text: str) -> str:
        return "".join(map(chr, encoding.encoded(self._tokenizer, text).ids))

    def _cuts(self, text: str) -> list[int] | None:
        """Word ends about a step apart, or None if a word is longer than a piece."""
        cuts = [0]
        while len(text) > cuts[-1] + 2 * _STEP:
            if not (end := self._word_end.search(text, cuts[-1] + _STEP, cuts[-1] + PIECE)):
                return None if len(text) > cuts[-1] + PIECE else [*cuts, len(text)]
            cuts.append(end.start())
        return [*cuts, len(text)]


class Neighbours:
    """The prompts of one call, which often start alike, as with the same shots. It lasts no longer,
    so its timing tells nothing of another caller's text."""

    def __init__(self, words: WordCache) -> None:
        self._words, self._last = words, ""
        self._start, self._start_ids = "", ""  # The first has the space after its last word.

    def ids(self, text: str) -> Steps[Ints]:
        words, last, self._last = self._words, self._last, text
        if not (words.is_sure and _LEAST_START < len(text) <= 2 * _STEP):
            return (yield from words.ids(text))
        if not (self._start and text.startswith(self._start)):
            if text[:_LEAST_START] != last[:_LEAST_START]:
                return numbers(words.starting(text))
            shared = bisect_left(range(len(text)), True, key=lambda n: text[:n] != last[:n]) - 1
            if not (cut := words.last_word(text[:shared])):
                return numbers(words.starting(text))
            self._start, self._start_ids = text[: cut + 1], words.starting(text[:cut])
        return numbers(self._start_ids + words.following(text[len(self._start) - 1 :]))


class _Known(dict[str, str]):
    def __init__(self, find: Callable[[str], str]) -> None:
        self._find = find

    def __missing__(self, word: str) -> str:
        found = self._find(word)
        if len(self) > _MOST_WORDS:
            self.clear()  # The common words are soon back.
        if len(word) <= _LONGEST_WORD:
            self[word] = found
        return found


def numbers(text: str) -> Ints:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
