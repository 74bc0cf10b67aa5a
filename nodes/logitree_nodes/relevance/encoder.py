"""Encodes a filled template as one text, in which only the template can make a special token."""

import re
from bisect import bisect_right
from unicodedata import is_normalized

import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.relevance.template import Filled
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text import encoding
from logitree_nodes.text.encoding import ID, START, Tokens


class GuardedEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._plain = tokenizer, Tokenizer(tokenizer.model)  # They share it.
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        # Markers such as Qwen's <think> are not flagged as special.
        self._names = {
            token: added.content
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if added.special or (added.content[0], added.content[-1]) == ("<", ">")
        }
        self._markers = np.array(list(self._names), np.int64)
        longest_first = sorted(self._names.values(), key=len, reverse=True)
        self._any_name = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def is_plain(self, filled: Filled) -> bool:
        """Whether no value has a marker's name, for a tokenizer that normalises to NFC at most."""
        names = self._any_name.finditer(filled.text)
        is_spoilt = any(_in_a_slot(filled, *name.span()) for name in names)
        return not is_spoilt and is_normalized("NFC", filled.text)

    def tokens(self, filled: Filled) -> Steps[Tokens]:
        """Only where a value has a marker's name is the text between two of ours encoded again."""
        tokens = yield from encoding.encode(self._tokenizer, filled.text)
        pieces, first, start, is_spoilt = [], 0, 0, False
        for at in np.flatnonzero(np.isin(tokens[:, ID], self._markers)).tolist():
            _, begin, end = tokens[at].tolist()
            if _in_a_slot(filled, begin, end):
                is_spoilt = True
            else:
                own = self._again(filled.text[start:begin], start)
                pieces += [(yield from own) if is_spoilt else tokens[first:at], tokens[at : at + 1]]
                first, start, is_spoilt = at + 1, end, False
            yield
        rest = (yield from self._again(filled.text[start:], start)) if is_spoilt else tokens[first:]
        return np.concatenate([*pieces, rest])

    def _again(self, text: str, origin: int) -> Steps[Tokens]:
        tokens, pieces, first = (yield from encoding.encode(self._plain, text)), [], 0
        # Unigram has the names among its ordinary pieces too.
        for at in np.flatnonzero(np.isin(tokens[:, ID], self._markers)).tolist():
            token, start, end = tokens[at].tolist()
            if len(name := self._names[token]) > 1 and name in text[start:end]:
                ids = [x.id for letter in name for x in self._plain.model.tokenize(letter)]
                spelt = np.array([(x, start, end) for x in ids], np.int64).reshape(-1, 3)
                pieces += [tokens[first:at], spelt]
                first = at + 1
            yield
        tokens = np.concatenate([*pieces, tokens[first:]])
        tokens[:, START:] += origin
        return tokens


def _in_a_slot(filled: Filled, start: int, end: int) -> bool:
    """The white space that a marker swallows does not count."""
    name = filled.text[start:end]
    start, end = end - len(name.lstrip()), start + len(name.rstrip())
    after = bisect_right(filled.slots, start, key=lambda slot: slot[1])
    return after < len(filled.slots) and filled.slots[after][0] < end
