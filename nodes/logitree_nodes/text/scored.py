"""The tokens of a request that are scored: all of a continuation's, or the assistant's turns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.authors import Stretch
from logitree_nodes.text.boundary import NO_IDS, PairEncoder, Split
from logitree_nodes.text.encoding import END, ID, START
from logitree_nodes.text.parts import Part
from logitree_nodes.text.spelling import ends_in_source


class Scored(NamedTuple):
    prompt: Ints
    spans: Ints
    continuation: Ints
    text: str  # Of the scored tokens.
    ends: Ints  # Of each of them, in that text.
    overlap: str = ""
    mask: Ints = NO_IDS  # As `continuation_mask`, unless all are scored.
    is_chat: bool = False  # Then the mask has each message's index, plus 1.

    @staticmethod
    def of(split: Split, continuation: str) -> "Scored":
        prompt, spans, [ids], overlap, ends, added = split
        return Scored(prompt, spans, ids, overlap + continuation + added, ends, overlap)

    def followed_by(self, token: int) -> "Scored":
        """With one more id that is only read, so that the row after the last token is known."""
        mask = np.append(np.ones_like(self.continuation), 0)
        return self._replace(continuation=np.append(self.continuation, token), mask=mask)

    @property
    def ids(self) -> Ints:
        return self.continuation[self.mask > 0] if len(self.mask) else self.continuation

    @property
    def turns(self) -> tuple[Ints, Ints]:
        """Their messages, and their counts of tokens."""
        if not self.is_chat:
            return NO_IDS, NO_IDS
        numbers, counts = np.unique(self.mask[self.mask > 0], return_counts=True)
        return numbers - 1, counts


class _Encoded(NamedTuple):
    ids: Ints
    spans: Ints
    starts: Ints  # In the chat's text, where a part of ids is one character.
    ends: Ints
    texts: list[str]


class TurnEncoder:
    def __init__(self, encoder: PairEncoder, card: Card) -> None:
        self._encoder, self._end_ids = encoder, {card.eos_id, *card.end_ids}
        added = encoder.tokenizer.get_added_tokens_decoder()
        self.marker_ids = {token for token, entry in added.items() if entry.special}

    def encode(
        self,
        parts: Sequence[Part],
        stretches: Sequence[Stretch],
        add_bos: bool | None,
        to_the_end: bool = False,
    ) -> Steps[Scored]:
        """A token is the assistant's if any of its text is. Nothing after the last one is kept,
        unless the last turn goes `to_the_end` of the template's text."""
        chat = yield from self._encoded(parts)
        mask = np.zeros(len(chat.ids), np.int64)
        for message, start, end, _ in stretches:
            first, stop = chat.ends.searchsorted(start, "right"), chat.starts.searchsorted(end)
            mask[first : self._through_marker(chat, int(first), int(stop))] = message + 1
            yield
        if to_the_end and mask.any():
            mask[np.flatnonzero(mask)[-1] :] = stretches[-1].message + 1
        ids, spans, *_ = self._encoder.started(Split(chat.ids, chat.spans), add_bos)
        if len(ids) == len(mask) and mask[:1].any():  # The text starts with a turn.
            ids, spans, mask = self._after_start(ids, spans, mask)
        scored = np.flatnonzero(whole := np.pad(mask, (len(ids) - len(mask), 0)))
        if not len(scored):
            raise InputError("the assistant's turns have no tokens under this chat template")
        first, stop = scored[0], scored[-1] + 1
        self._encoder.check(ids[:stop])
        texts = [chat.texts[at] for at in np.flatnonzero(mask).tolist()]
        ends, spans = np.cumsum([*map(len, texts)]), spans[: max(stop - 1, 1)]
        return Scored(
            ids[:first], spans, ids[first:stop], "".join(texts), ends, "", whole[first:stop], True
        )

    def _after_start(self, ids: Ints, spans: Ints, mask: Ints) -> tuple[Ints, Ints, Ints]:
        [start] = self._encoder.with_start(NO_IDS)
        if ids[0] == start:
            return ids, spans, np.concatenate([[0], mask[1:]])
        return np.concatenate([[start], ids]), np.concatenate([[0], spans]), mask

    def _through_marker(self, chat: _Encoded, first: int, stop: int) -> int:
        """A template may count the line break after an end marker in, or the marker itself out."""
        solid = (at for at in range(stop - 1, first - 1, -1) if chat.texts[at].strip())
        if (last := next(solid, None)) is not None and chat.ids[last] in self._end_ids:
            return last + 1
        solid = (at for at in range(stop, len(chat.ids)) if chat.texts[at].strip())
        if (following := next(solid, None)) is not None and chat.ids[following] in self._end_ids:
            return following + 1
        return last + 1 if last is not None and chat.ids[last] in self.marker_ids else stop

    def _encoded(self, parts: Sequence[Part]) -> Steps[_Encoded]:
        each, texts, origin = [np.zeros((0, 4), np.int64)], list[str](), 0
        for number, (content, isolated) in enumerate(parts, 1):
            if isinstance(content, str):
                tokens, size = (yield from self._encoder.tokens(content)), len(content)
                ends = ends_in_source(tokens, size).tolist()
                texts += [content[start:end] for start, end in pairwise([0, *ends])]
            else:
                self._encoder.check(ids := np.array(content, np.int64))
                tokens, size = np.column_stack([ids, 0 * ids, 0 * ids + 1]), 1
                texts += map(self._spelt, content)
            spans = np.full(len(tokens), number * isolated)
            each.append(np.column_stack([tokens[:, ID], spans, tokens[:, [START, END]] + origin]))
            origin += size
        ids, spans, starts, ends = np.concatenate(each).T.copy()
        spans[:1] *= ids[:1] != self._encoder.bos_id  # It stands before all the parts.
        return _Encoded(ids, spans[: np.flatnonzero(spans).max(initial=0) + 1], starts, ends, texts)

    def _spelt(self, token: int) -> str:
        return str(self._encoder.tokenizer.decode([token], False)) if token < 1 << 32 else ""
