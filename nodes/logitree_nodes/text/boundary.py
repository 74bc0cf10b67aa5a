"""Where a prompt's ids end and its continuation's begin, and what stands before them."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypedDict
from unicodedata import is_normalized
from weakref import WeakValueDictionary

import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.runtime.arrays import Bools, Ints
from logitree_nodes.runtime.card import TOKENIZER_FILE, Card
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text import encoding
from logitree_nodes.text.encoding import END, ID, NO_TOKENS, START, Prefix, Tokens
from logitree_nodes.text.parts import Part
from logitree_nodes.text.spelling import ends_in_source
from logitree_nodes.text.tokenizer_file import automatic_bos, load_tokenizer
from logitree_nodes.text.word_cache import GUARD, Neighbours, WordCache, numbers

NO_IDS = NO_TOKENS[:, ID]

_ADD_BOS = {-1: None, 0: False, 1: True}
_IN_USE: "WeakValueDictionary[object, PairEncoder]" = WeakValueDictionary()


class EncodingOptions(TypedDict):
    joint: bool
    add_bos: bool | None
    add_eos: bool


def encoding_options(inputs: Tensors, row: int) -> EncodingOptions:
    boundary = inputs["boundary"][row, 0] if "boundary" in inputs else b"joint"
    add_bos = int(inputs["add_bos"][row, 0]) if "add_bos" in inputs else -1
    if boundary not in (b"joint", b"separate"):
        raise InputError('boundary must be "joint" or "separate"')
    if add_bos not in _ADD_BOS:
        raise InputError(f"add_bos must be 1, 0 or -1 (as the tokenizer would), not {add_bos}")
    add_eos = "add_eos" in inputs and bool(inputs["add_eos"][row, 0])
    return {"joint": boundary == b"joint", "add_bos": _ADD_BOS[add_bos], "add_eos": add_eos}


class Split(NamedTuple):
    prompt: Ints
    spans: Ints  # Of the prompt's first ids: 0, or the number of an isolated part.
    continuations: Sequence[Ints] = ()
    overlap: str = ""  # The end of the prompt's text that the scored tokens cover.
    ends: Ints = NO_IDS  # Of the first continuation's tokens, in the overlap and its text.
    added: str = ""  # The text of an EOS after that one.


class _Cut(NamedTuple):
    """The end of a prompt's text with one continuation."""

    tokens: Tokens
    first: int  # That is scored.


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer, *, bos_id: int | None, eos_id: int | None) -> None:
        automatic = automatic_bos(tokenizer)
        self.adds_bos = automatic is not None
        self.bos_id = bos_id if automatic is None else automatic
        self._start_id = eos_id if self.bos_id is None else self.bos_id
        self.tokenizer, self.embeddings, self._eos_id = tokenizer, math.inf, eos_id
        # It adds the special tokens, which is done here, and trims spaces out of the offsets.
        self.tokenizer.post_processor = None

    @cached_property
    def words(self) -> WordCache:
        return WordCache(self.tokenizer)

    @staticmethod
    def load(folder: Path) -> "PairEncoder":
        """The nodes of one process share it, since a tokenizer takes tens of megabytes."""
        card, path = Card.read(folder), folder / TOKENIZER_FILE
        digest = path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        key = digest, card.bos_id, card.eos_id, card.splits_special, card.embeddings
        if not (encoder := _IN_USE.get(key)):
            encoder = PairEncoder(load_tokenizer(path), bos_id=card.bos_id, eos_id=card.eos_id)
            encoder.tokenizer.encode_special_tokens = card.splits_special
            encoder.embeddings = card.embeddings
        return _IN_USE.setdefault(key, encoder)

    def encode(
        self,
        parts: Sequence[Part],
        continuations: Sequence[str],
        *,
        joint: bool,
        add_bos: bool | None,
        add_eos: bool = False,
        name: str = "continuation",  # For errors, with {} for its place.
        wants_ends: bool = True,
        among: Neighbours | None = None,
    ) -> Steps[Split]:
        """All start at the earliest token that reaches into any, so they cover the same text."""
        parts, text = [part for part in parts if part.content], ""
        if joint and parts and isinstance(parts[-1].content, str) and not parts[-1].isolated:
            text = str(parts.pop().content)
        lead, spans = yield from self._parts(parts)
        if self._are_words(text, continuations):
            split = yield from self._by_words(text, continuations, wants_ends, among)
        elif cut := self.words.last_word(text):  # Only that one can depend on what follows.
            lead = np.concatenate([lead, (yield from self.words.ids(text[:cut]))])
            split = yield from self._by_offsets(GUARD + text[cut:], continuations, name)
            split = split._replace(prompt=split.prompt[self.words.guard_length :])
        else:
            split = yield from self._by_offsets(text, continuations, name)
        if len(lead):
            split = Split(np.concatenate([lead, split.prompt]), spans, *split[2:])
        if self._has_spare_tokens:
            self.check(np.concatenate([split.prompt, *split.continuations]))
        split = self.started(split, add_bos)
        return self._ended(split) if add_eos else split

    def _ended(self, split: Split) -> Split:
        """With EOS after each continuation that does not end in it already."""
        if (eos := self._eos_id) is None:
            raise InputError("add_eos is set, but this model has no EOS token")
        ended = [ids if ids[-1] == eos else np.append(ids, eos) for ids in split.continuations]
        if ended[0] is split.continuations[0] or not len(ends := split.ends):
            return split._replace(continuations=ended)
        name = self.tokenizer.decode([eos], False)
        return split._replace(
            continuations=ended, ends=np.append(ends, ends[-1] + len(name)), added=name
        )

    def _are_words(self, text: str, continuations: Sequence[str]) -> bool:
        parts_them = self.words.parts_them
        return all(parts_them(text, x) and is_normalized("NFC", x) for x in continuations)

    def _by_words(
        self, text: str, continuations: Sequence[str], wants_ends: bool, among: Neighbours | None
    ) -> Steps[Split]:
        words, own = self.words, []
        for continuation in continuations:
            own.append(numbers(words.following(continuation)))
            yield
        ends = numbers(words.sizes(continuations[0])).cumsum() if wants_ends else NO_IDS
        return Split((yield from (among or words).ids(text)), NO_IDS, own, "", ends)

    def _by_offsets(self, text: str, continuations: Sequence[str], name: str) -> Steps[Split]:
        known = None
        if len(continuations) > 1:
            known = yield from encoding.prefix_of(self.tokenizer, text)
        rests = []  # How many ids each shares with the leader's prompt, the rest, and its start.
        for at, continuation in enumerate(continuations):
            tokens, first = cut = yield from self._cut(text, known, continuation, name.format(at))
            if not at:
                leader, shared = cut, first
            else:
                shared = _shared(leader.tokens[: leader.first, ID], tokens[:first, ID])
            rests.append((shared, tokens[shared:, ID].copy(), tokens[shared, START]))
        shared, _, start = min(rests, key=lambda rest: (rest[0], rest[2]))
        ids, overlap = leader.tokens[:, ID], text[start:]
        settled = NO_IDS if known is None else known.settled[:, ID]
        ends = ends_in_source(leader.tokens[shared:], len(text) + len(continuations[0]))
        return Split(
            np.concatenate([settled, ids[:shared]]),
            NO_IDS,
            [np.concatenate([ids[shared:own], rest]) for own, rest, _ in rests],
            overlap,
            np.maximum(ends - (len(text) - len(overlap)), 0),
        )

    def encode_prompt(self, parts: Sequence[Part], *, add_bos: bool | None) -> Steps[Split]:
        self.check((split := Split(*(yield from self._parts(parts)))).prompt)
        return self.started(split, add_bos)

    def check(self, ids: Ints) -> None:
        """A tokenizer may have gained tokens that its model has not."""
        last = int(ids.max(initial=0))
        if self.embeddings <= last < 1 << 32 and (name := self.tokenizer.id_to_token(last)):
            raise InputError(
                f"the text has {name!r}, whose id is {last}, outside the model's "
                f"[0, {self.embeddings}): leave it out, or resize the model's embeddings"
            )

    @cached_property
    def _has_spare_tokens(self) -> bool:
        return bool(max(self.tokenizer.get_vocab().values(), default=0) >= self.embeddings)

    def tokens(self, text: str) -> Steps[Tokens]:
        return encoding.encode(self.tokenizer, text)

    def with_start(self, ids: Ints) -> Ints:
        return self.started(Split(ids, NO_IDS), None).prompt

    def started(self, split: Split, add_bos: bool | None) -> Split:
        add_bos = self.adds_bos if add_bos is None else add_bos
        if add_bos and self.bos_id is None:
            raise InputError("add_bos is set, but this model has no BOS token")
        prompt, spans, continuations, overlap, ends, _ = split
        if len(prompt) and (not add_bos or prompt[0] == self.bos_id):
            return split
        if self._start_id is None:
            raise InputError("the prompt is empty, and this model has no BOS or EOS to start from")
        if continuations and not (len(prompt) or overlap):  # A whole text may bring its own BOS.
            continuations = [x[int(len(x) > 1 and x[0] == self.bos_id) :] for x in continuations]
            ends = ends[-len(continuations[0]) :]
        prompt = np.concatenate([[self._start_id], prompt])
        spans = np.concatenate([[0], spans]) if len(spans) else spans
        return Split(prompt, spans, continuations, overlap, ends)

    def _parts(self, parts: Sequence[Part]) -> Steps[tuple[Ints, Ints]]:
        """Each is encoded alone. Gives their ids, and their spans up to the last isolated one."""
        if not (parts := [part for part in parts if part.content]):
            return NO_IDS, NO_IDS
        each = []
        for content, _ in parts:
            if isinstance(content, str):
                each.append((yield from self.words.ids(content)))
            else:
                each.append(np.array(content, np.int64))
        ids = np.concatenate(each)
        marks = [number * part.isolated for number, part in enumerate(parts, 1)]
        spans = np.repeat(marks, [len(own) for own in each])
        if len(ids) and ids[0] == self.bos_id:
            spans[0] = 0  # It stands before all the parts, even if the first one brings it.
        return ids, spans[: np.flatnonzero(spans).max(initial=0) + 1]

    def _cut(self, text: str, known: Prefix | None, continuation: str, name: str) -> Steps[_Cut]:
        """The boundary rule. If the text is `known`, its settled tokens are left out."""
        if not continuation:
            raise InputError(f"{name} is empty")
        if known is None:
            tokens = yield from self.tokens(text + continuation)
        else:
            tokens = yield from encoding.encode(self.tokenizer, continuation, known)
        first = _first(tokens[:, END] > (join := len(text)))
        _, start, end = tokens[first].tolist() if first < len(tokens) else (0, join + 1, 0)
        only_spaces = start < join and continuation[: end - join].isspace()
        if start > join or only_spaces:
            alone = (yield from self.tokens(text)) if known is None else known.held
            same = _shared(tokens[:, ID], alone[:, ID])
            if only_spaces and same > first:
                first += 1  # A marker has swallowed them, and is the token that it was without.
            elif start > join and same < len(alone):
                first = min(first, same)  # A normaliser changed the prompt, as NFC's accents do.
        if first == len(tokens):
            raise InputError(f"{name} has no tokens: the tokenizer discards all of its text")
        return _Cut(tokens, first)


def _shared(ours: Ints, theirs: Ints) -> int:
    length = min(len(ours), len(theirs))
    return _first(ours[:length] != theirs[:length])


def _first(flags: Bools) -> int:
    """Or their count, if none is set."""
    return int(found[0]) if len(found := flags.nonzero()[0]) else len(flags)
