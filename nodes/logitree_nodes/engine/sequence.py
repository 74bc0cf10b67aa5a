"""The units of work: a sequence, and the group of sequences that one call brings.

The prefix that all of a group's sequences share is its stem, and the rest of each is a branch.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from logitree_nodes.engine.radix_tree import Path, Scope, shared_length
from logitree_nodes.engine.strands import Strand, strands
from logitree_nodes.runtime.arrays import Bools, Floats, Ints
from logitree_nodes.runtime.node import Reply
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import NO_EXTRAS, Entries, Extras, Summary

_PIECE_BYTES = 1024
_SORTED_AT_ONCE = 512


@dataclass(eq=False, slots=True)
class Question:
    """What a score needs of each row."""

    targets: Ints  # The id to read from each.
    options: rules.RowOptions
    top: int
    summaries: Summary  # The call's.
    row: int
    wanted: Bools | None = None  # Of the targets, unless all are.
    extras: Extras = NO_EXTRAS

    def entries(self, rows: Ints, targets: Ints) -> Entries:
        return self.options.entries(rows, targets, self.top, self.extras)

    @property
    def summary(self) -> Summary:
        """Receives one entry per target."""
        return self.summaries[self.row]


class WholeRows(Protocol):
    """Receives rows of logits whole, as an array of [rows, vocabulary] does."""

    def __len__(self) -> int: ...

    def __setitem__(self, rows: slice | Ints, logits: Floats, /) -> None: ...


@dataclass(eq=False, slots=True)
class Seq:
    """Until it runs it has only views of its call's tensors, whose rows may share a long prompt."""

    prompt: Ints
    continuation: Ints  # May be empty.
    scope: Scope
    output: Question | WholeRows  # Of the last rows.
    spans: Ints | None = None
    rotary: bool = False
    lease: bytes = b""  # With one, its slots stay held for the sequence that will extend it.
    paths: tuple[Path, ...] = ()  # Of the strands, from first pass to last.
    rows_read: int = 0
    tokens_computed: int = 0
    length: int = field(init=False)
    first_row: int = field(init=False)
    _strands: list[Strand] | None = None

    def __post_init__(self) -> None:
        rows = self.output.targets if isinstance(self.output, Question) else self.output
        self.length = len(self.prompt) + max(len(self.continuation) - 1, 0)
        self.first_row = self.length - len(rows)

    @property
    def tokens(self) -> Ints:
        if self._strands and self.spans is None:
            return self._strands[0].keys
        return rules.fed_ids(self.prompt, self.continuation)

    @property
    def strands(self) -> list[Strand]:
        if self._strands is None:
            self._strands = strands(self.tokens, self.scope, self.spans, rotary=self.rotary)
        return self._strands

    @property
    def chain(self) -> Strand:
        return self.strands[0]

    @property
    def done(self) -> bool:
        """Passes have taken all of its rows. The last of them may still be running."""
        return self.first_row + self.rows_read == self.length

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
        self.branch = self.longest - len(self.stem)
        self.most_tokens = sum(lengths) - (len(seqs) - 1) * len(self.stem)

    def forks(self, seq: Seq, after: Seq | None) -> Iterator[int]:
        """The lengths at which later sequences leave this one. A later call may extend the last."""
        if not after:
            yield seq.length
        elif (shared := len(_shared(seq, after))) < after.length:
            yield shared
        if len(self.stem) < seq.length:
            yield len(self.stem)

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
            batch.append((salt, owner is None, offset, _key(seq, pieces), at))
            yield
        batches.append(sorted(batch))
    ordered = []
    for _, _, _, _, at in heapq.merge(*batches):
        ordered.append(seqs[at])
        yield
    return ordered


def _key(seq: Seq, pieces: dict[bytes, bytes]) -> tuple[bytes, ...]:
    if seq.spans is None:
        keys = seq.prompt.tobytes() + seq.continuation[:-1].tobytes()
    else:
        keys = seq.chain.keys.tobytes()
        seq.drop_strands()
    if len(keys) < _PIECE_BYTES:
        return (keys,)
    own = [keys[start : start + _PIECE_BYTES] for start in range(0, len(keys), _PIECE_BYTES)]
    return tuple(map(pieces.setdefault, own, own))


def _shared(first: Seq, last: Seq) -> Ints:
    """The prefix that these two share, and so all the sequences that sort between them."""
    ours, theirs = first.chain, last.chain
    return ours.keys[: shared_length(ours.keys, theirs.keys) if ours.scope == theirs.scope else 0]
