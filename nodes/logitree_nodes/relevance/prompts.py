"""From a query and a document to the ids that are scored, with the document cut on request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitree_nodes.relevance.encoder import GuardedEncoder
from logitree_nodes.relevance.methods import Judge
from logitree_nodes.relevance.template import Filled
from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.encoding import END, ID, START, Tokens
from logitree_nodes.text.word_cache import GUARD

_SHORT = 4096  # In characters.


class Cutting(NamedTuple):
    most: int  # Tokens of the document.
    from_left: bool


class Prompt(NamedTuple):
    ids: Ints
    continuations: list[Ints]  # The query, or yes and no.
    truncated: bool = False

    @property
    def length(self) -> int:
        return len(self.ids) + max(map(len, self.continuations))


class Prompts:
    def __init__(self, encoder: PairEncoder, context: int) -> None:
        self._encoder, self._guarded = encoder, GuardedEncoder(encoder.tokenizer)
        self._room = context + 1  # Rule 5.
        self._last: tuple[object, Any] = None, None  # An ending, and its ids.

    def fitted(
        self, judge: Judge, query: str, document: str, cutting: Cutting | None
    ) -> Steps[Prompt]:
        if not cutting:
            if (prompt := (yield from self._whole(judge, query, document))).length <= self._room:
                return prompt
            yield from self._check_room(judge, query)
            raise InputError(
                f"the document is too long: with the prompt it has {prompt.length} tokens, and the "
                f"model takes {self._room}. Shorten it, or set truncate or max_tokens_per_doc"
            )
        tokens = yield from self._guarded.tokens(Filled(document, [(0, len(document))]))
        count = min(cutting.most, self._room)
        while True:  # Tokens may merge otherwise at a cut, so each is measured.
            kept = _cut(document, tokens, count, cutting.from_left)
            if (prompt := (yield from self._whole(judge, query, kept))).length <= self._room:
                return prompt._replace(truncated=kept != document)
            yield from self._check_room(judge, query)
            count = min(count, len(tokens)) - (prompt.length - self._room)

    def _check_room(self, judge: Judge, query: str) -> Steps[None]:
        if (length := (yield from self._whole(judge, query, "")).length) >= self._room:
            raise InputError(
                f"the query and the template have {length} tokens, and the model takes "
                f"{self._room}, which leaves no room for a document: shorten them"
            )

    def _whole(self, judge: Judge, query: str, document: str) -> Steps[Prompt]:
        """As by the boundary rule, a token that reaches into the query or a label is scored."""
        values = {"query": query, "document": document, "instruction": judge.instruction}
        text, slots = filled = judge.template.fill(values)
        join, words = len(text) if judge.labels else slots[-1][0], self._encoder.words
        cut = words.last_word(text[:join]) if len(text) - join < _SHORT else 0
        if not (cut and self._guarded.is_plain(filled)):
            ids, continuations = yield from self._split(filled, join, judge.labels)
        else:  # What follows that word is the same for each document, unless it is one's last.
            ending = Filled(GUARD + text[cut:], []), join - cut + len(GUARD), judge.labels
            if self._last[0] != ending:
                self._last = ending, (yield from self._split(*ending))
            last, continuations = self._last[1]
            self._encoder.check(head := (yield from words.ids(text[:cut])))
            ids = np.concatenate([head, last[words.guard_length :]])
        return Prompt(self._encoder.with_start(ids), continuations)

    def _split(
        self, filled: Filled, join: int, labels: Sequence[str] | None
    ) -> Steps[tuple[Ints, list[Ints]]]:
        rows, firsts = [], []
        for label in labels or [""]:
            tokens = yield from self._guarded.tokens(Filled(filled.text + label, filled.slots))
            if not (reaches := tokens[:, END] > join).any():
                subject = f"the label {label[:100]!r}" if label else "the query"
                raise InputError(f"{subject} has no tokens: the tokenizer discards all of its text")
            self._encoder.check(ids := tokens[:, ID].copy())
            rows.append(ids)
            firsts.append(int(reaches.argmax()))
        if len(rows) > 1 and np.array_equal(rows[0], rows[1]):
            raise InputError("yes_label and no_label have the same tokens")
        first = min(firsts)
        first = int(np.flatnonzero(rows[0][:first] != rows[-1][:first]).min(initial=first))
        return rows[0][:first], [row[first:] for row in rows]


def _cut(text: str, tokens: Tokens, count: int, from_left: bool) -> str:
    """At most so many of its tokens. A character that the cut would split goes too."""
    if count >= len(tokens):
        return text
    if count < 1:
        return ""
    return text[tokens[-count - 1, END] :] if from_left else text[: tokens[count, START]]
