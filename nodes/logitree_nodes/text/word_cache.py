"""The ids of a text, from those of its words, where a tokenizer is sure to give the same.

The library takes microseconds for a token, which is longer than a small model on a GPU does. Most
byte-level tokenizers first cut a text by a pattern that never joins a space to the letter or sign
before it. So each word, with the white space before it, has the same ids wherever it stands.
"""

import json
import re
import sys
from collections.abc import Iterator
from itertools import compress, count, pairwise
from operator import not_
from typing import Any, cast

import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import InputError
from logitree_nodes.text.encoding import ID, PIECE, WORD_END, pieces

_MOST_WORDS, _LONGEST_WORD = 1 << 17, 32  # About 25 MB.

# The parts of a pattern that cannot match a space, and the alternatives that are made of them.
_SOLID = r"""(?:
    \\p\{[LMN][a-z]?\} | \[(?:\\p\{[LMN][a-z]?\}|\\[rn]|/)+\] | \[\^\\s(?:\\p\{\w+\})+\]
    | '[a-z]+ | \(\?i:'[a-z]+(?:\|'[a-z]+)*\)
)(?:[?*+]|\{\d,\d\})?"""
_LEAD = r"(?:[ ]\?|\\s\*|\[\^\\r\\n(?:\\p\{\w+\})+\]\?)?"
_ALTERNATIVE = rf"(?:{_LEAD}(?:{_SOLID})+|\\s\+\(\?!\\S\))"
_CUTS_AT_WORD_ENDS = re.compile(rf"(?:{_ALTERNATIVE}\|)+\\s\+", re.VERBOSE)


class WordCache:
    """For one thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._is_sure = tokenizer, has_independent_words(tokenizer)
        # From a word without its first space to its ids, as characters, which join the fastest.
        self._known: dict[str, str] = {}

    def ids(self, text: str) -> Iterator[Ints]:
        """In pieces, so that a long text holds up no other."""
        if not (self._is_sure and (cuts := _cuts(text))):
            return (piece[:, ID] for piece in pieces(self._tokenizer, text))
        return (self._piece(text[start:stop]) for start, stop in pairwise(cuts))

    def _piece(self, text: str) -> Ints:
        first, *words = WORD_END.split(text)
        found = list(map(self._known.get, words))
        places = list(compress(count(), map(not_, found)))
        new = list({words[at] for at in places})
        start, *encoded = self._encoded([first, *(f" {word}" for word in new)])
        learnt = dict(zip(new, encoded, strict=True))
        for at in places:
            found[at] = learnt[words[at]]
        if len(self._known) > _MOST_WORDS:
            self._known.clear()  # The common words are soon back.
        self._known.update((word, x) for word, x in learnt.items() if len(word) <= _LONGEST_WORD)
        ids = (start + "".join(cast(list[str], found))).encode("utf-32-le", "surrogatepass")
        return np.frombuffer(ids, "<u4").astype(np.int64)

    def _encoded(self, texts: list[str]) -> Iterator[str]:
        try:
            found = self._tokenizer.encode_batch_fast(texts)
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(f"this model's tokenizer cannot encode the text: {error}") from None
        return ("".join(map(chr, encoding.ids)) for encoding in found)


def _cuts(text: str) -> list[int] | None:
    """Word ends about a piece apart, or None if a word is longer than that."""
    cuts = [0]
    while len(text) > cuts[-1] + 2 * PIECE:
        if not (end := WORD_END.search(text, cuts[-1] + PIECE, cuts[-1] + 2 * PIECE)):
            return None
        cuts.append(end.start())
    return [*cuts, len(text)]


def has_independent_words(tokenizer: Tokenizer) -> bool:
    added = tokenizer.get_added_tokens_decoder().values()
    if any(x.rstrip or x.single_word or WORD_END.search(x.content) for x in added):
        return False
    if tokenizer.get_vocab_size() > sys.maxunicode:
        return False
    if _steps(tokenizer.normalizer, "normalizers") not in ([], [{"type": "NFC"}]):
        return False
    *first, last = _steps(tokenizer.pre_tokenizer, "pretokenizers") or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"] or tokenizer.post_processor:
        return False
    splits = [step for step in first if step["type"] != "Digits"]
    return all(map(_cuts_at_word_ends, splits)) and bool(splits or last["use_regex"])


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    found = json.loads(part.__getstate__()) if part is not None else {key: []}
    return list(found.get(key, [found]))


def _cuts_at_word_ends(step: dict[str, Any]) -> bool:
    keeps_matches = (step.get("behavior"), step.get("invert")) in [
        ("Isolated", False),
        ("Removed", True),
    ]
    pattern = step["type"] == "Split" and keeps_matches and step["pattern"].get("Regex")
    return bool(pattern and _CUTS_AT_WORD_ENDS.fullmatch(pattern))
