"""The units of work: a sequence, and the group of sequences that one call brings.

The prefix that all of a group's sequences share is its stem, and the rest of each is a branch.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from logitree_nodes.engine.radix_tree import ID_BYTES, Path, Scope, shared_length
from logitree_nodes.engine.strands import Strand, strands
from logitree_nodes.runtime.arrays import Bools, Floats, Ints
from logitree_nodes.runtime.node import Reply
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import Entries, Extras, Summary

_PIECE_BYTES = 1024
_SORTED_AT_ONCE = 256


@dataclass(eq=False, slots=True)
class Question:
    """What a score needs, for a call's rows that have the same options.

    The arrays are the whole call's, with its [rows, entries] along one axis.
    """

    targets: Ints  # The id to read from each row of logits.
    wanted: Bools | None  # Unless all are.
    summaries: Summary
    options: rules.RowOptions
    top: int
    extras: Extras
    candidates: Ints | None = None

    def entries(self, rows: Ints, places: Ints) -> Entries:
        more = None if self.candidates is None else self.candidates[places]
        return self.options.entries(rows, self.targets[places], self.top, self.extras, more)


class WholeRows(Protocol):
    """Receives rows of logits whole, as an array of [rows, vocabulary] does."""

    def __setitem__(self, rows: slice | Ints, logits: Floats, /) -> None: ...


class HiddenRows(NamedTuple):
    """Receives the rows that the head would project, for a call's entries that are wanted."""

    wanted: Bools | None
    rows: Floats
    places: Ints  # Of each entry, among the rows.

    def __setitem__(self, entries: slice | Ints, hidden: Floats, /) -> None:
        self.rows[self.places[entries]] = hidden


@dataclass(eq=False, slots=True)
class Seq:
    """Its ids are int64 as bytes, which Python cuts and compares far faster than short arrays."""

    prompt: bytes  # Many may share a long one, so it is joined to the rest only while this runs.
    rest: bytes
    scope: Scope
    output: Question | WholeRows
    count: int  # Of its last tokens, whose logits are read.
    places: list[int]  # Where those start in the output: once for each row that feeds these ids.
    spans: Ints | None = None
    rotary: bool = False
    lease: bytes = b""  # With one, its slots stay held for the sequence that will extend it.
    paths: tuple[Path, ...] = ()  # Of the strands, from first pass to last.
    tokens_computed: int = 0
    length: int = field(init=False)
    read_to: int = field(init=False)  # The first position whose logits no pass has taken.
    _strands: list[Strand] | None = None

    def __post_init__(self) -> None:
        self.length = (len(self.prompt) + len(self.rest)) // ID_BYTES
        self.read_to = self.length - self.count

    @property
    def tokens(self) -> Ints:
        return np.frombuffer(self.prompt + self.rest, np.int64)

    @property
    def strands(self) -> list[Strand]:
        if self._strands is None:
            self._strands = strands(self.prompt + self.rest, self.scope, self.spans, self.rotary)
        return self._strands

    @property
    def done(self) -> bool:
        """The last of its passes may still be running."""
        return self.read_to == self.length

    def drop_strands(self) -> None:
        self._strands = None


class SeqGroup:
    def __init__(self, seqs: Sequence[Seq], reply: Reply, answer: Callable[[int], None]) -> None:
        """The sequences are `depth_first`. Once they are done, `answer` is told the passes."""
        self.seqs, self.reply, self._answer = deque(seqs), reply, answer
        self._all_seqs = seqs
        self.passes = 0
        self.alone = False  # It was in a pass that failed, so it shares no other.
        self.stem = _shared(seqs[0], seqs[-1])
        self.longest = max(lengths := [seq.length for seq in seqs])
        self.branch = self.longest - (stem := len(self.stem) // ID_BYTES)
        self.most_tokens = sum(lengths) - (len(seqs) - 1) * stem

    def forks(self, seq: Seq, after: Seq | None) -> Iterator[int]:
        """The lengths at which later sequences leave this one. A later call may extend the last."""
        if not after:
            yield seq.length
        elif (shared := len(_shared(seq, after)) // ID_BYTES) < after.length:
            yield shared
        if (stem := self.longest - self.branch) < seq.length:
            yield stem

    def pop_finished(self) -> list[Seq]:
        """The sequences that are done, or all if the group was cancelled or failed."""
        finished, ended = [], self.reply.done()
        while self.seqs and (ended or self.seqs[0].done):
            finished.append(seq := self.seqs.popleft())
            seq.drop_strands()
        return finished

    def reopen(self) -> None:
        """Takes back the sequences whose passes were undone."""
        self.seqs = deque(seq for seq in self._all_seqs if not seq.done)

    def finish(self) -> None:
        if not self.reply.done():
            self._answer(self.passes)


def depth_first(seqs: Sequence[Seq]) -> Steps[Sequence[Seq]]:
    """The order in which no token is computed twice, however small the cache.

    It walks the prefix tree: all that a sequence shares with later ones is on the next one's path.
    """
    if len(seqs) == 1:
        return seqs
    batches = []  # Each is sorted alone, since one `sorted` could not give way.
    pieces: dict[bytes, bytes] = {}  # Equal pieces of the keys are kept once.
    for start in range(0, len(seqs), _SORTED_AT_ONCE):
        batch = []
        for at, seq in enumerate(seqs[start : start + _SORTED_AT_ONCE], start):
            salt, owner, offset = seq.scope
            batch.append((salt, owner is None, offset, key := _key(seq, pieces), at))
            if len(key) > 1:
                yield
        batches.append(sorted(batch))
        yield
    ordered, merged = list[Seq](), heapq.merge(*batches)
    while len(ordered) < len(seqs):
        ordered += [seqs[entry[-1]] for entry in islice(merged, _SORTED_AT_ONCE)]
        yield
    return ordered


def _key(seq: Seq, pieces: dict[bytes, bytes]) -> tuple[bytes, ...]:
    if seq.spans is None:
        keys = seq.prompt + seq.rest
    else:
        keys = seq.strands[0].keys
        seq.drop_strands()
    if len(keys) < _PIECE_BYTES:
        return (keys,)
    own = [keys[start : start + _PIECE_BYTES] for start in range(0, len(keys), _PIECE_BYTES)]
    return tuple(map(pieces.setdefault, own, own))


def _shared(first: Seq, last: Seq) -> bytes:
    """The prefix that these two share, and so all the sequences that sort between them."""
    ours, theirs = first.strands[0], last.strands[0]
    if first is last or ours.scope != theirs.scope:
        return ours.keys * (first is last)
    return ours.keys[: shared_length(ours.keys, theirs.keys) * ID_BYTES]
