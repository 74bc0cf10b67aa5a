"""The units of work: a job is one sequence, and an order is the jobs of one call.

The prefix that all of an order's jobs share is its stem, and the rest of a job is a branch.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from logitree_nodes.engine.blocks import Strand, strands
from logitree_nodes.engine.tree import Path, Scope, shared_length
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
class Job:
    """Until it runs it has only views of its call's tensors, whose rows may share a long prompt."""

    prompt: Ints
    continuation: Ints  # May be empty.
    scope: Scope
    output: Question | WholeRows  # Of the last rows.
    spans: Ints | None = None
    rotary: bool = False
    lease: bytes = b""  # With one, its slots stay held for the job that will extend it.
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


class Order:
    def __init__(self, jobs: Sequence[Job], reply: Reply, answer: Callable[[int], None]) -> None:
        """The jobs are `depth_first`. Once they are done, `answer` is told the passes."""
        self.jobs, self.reply, self._answer = deque(jobs), reply, answer
        self._all_jobs = jobs
        self.passes = 0
        self.alone = False  # It was in a pass that failed, so it shares no other.
        self.stem = _shared(jobs[0], jobs[-1])
        self.longest = max(lengths := [job.length for job in jobs])
        self.branch = self.longest - len(self.stem)
        self.most_tokens = sum(lengths) - (len(jobs) - 1) * len(self.stem)

    def forks(self, job: Job, after: Job | None) -> Iterator[int]:
        """The lengths at which later jobs leave this one. A later call may extend the last."""
        if not after:
            yield job.length
        elif (shared := len(_shared(job, after))) < after.length:
            yield shared
        if len(self.stem) < job.length:
            yield len(self.stem)

    def pop_finished(self) -> list[Job]:
        """The jobs that are done, or all if the order was cancelled or failed."""
        finished, ended = [], self.reply.done()
        while self.jobs and (ended or self.jobs[0].done):
            finished.append(job := self.jobs.popleft())
            job.drop_strands()
        return finished

    def reopen(self) -> None:
        """Takes back the jobs whose passes were undone."""
        self.jobs = deque(job for job in self._all_jobs if not job.done)

    def finish(self) -> None:
        if not self.reply.done():
            self._answer(self.passes)


def depth_first(jobs: Sequence[Job]) -> Steps[Sequence[Job]]:
    """The order in which no token is computed twice, however small the cache.

    It walks the prefix tree: all that a job shares with later ones is on the next one's path.
    """
    if len(jobs) == 1:
        return jobs
    batches = []  # Each is sorted alone, since one `sorted` could not give way.
    pieces: dict[bytes, bytes] = {}  # Equal pieces of the keys are kept once.
    for start in range(0, len(jobs), _SORTED_AT_ONCE):
        batch = []
        for at, job in enumerate(jobs[start : start + _SORTED_AT_ONCE], start):
            salt, owner, offset = job.scope
            batch.append((salt, owner is None, offset, _key(job, pieces), at))
            yield
        batches.append(sorted(batch))
    ordered = []
    for _, _, _, _, at in heapq.merge(*batches):
        ordered.append(jobs[at])
        yield
    return ordered


def _key(job: Job, pieces: dict[bytes, bytes]) -> tuple[bytes, ...]:
    if job.spans is None:
        keys = job.prompt.tobytes() + job.continuation[:-1].tobytes()
    else:
        keys = job.chain.keys.tobytes()
        job.drop_strands()
    if len(keys) < _PIECE_BYTES:
        return (keys,)
    own = [keys[start : start + _PIECE_BYTES] for start in range(0, len(keys), _PIECE_BYTES)]
    return tuple(map(pieces.setdefault, own, own))


def _shared(first: Job, last: Job) -> Ints:
    """The prefix that these two share, and so all the jobs that sort between them."""
    ours, theirs = first.chain, last.chain
    return ours.keys[: shared_length(ours.keys, theirs.keys) if ours.scope == theirs.scope else 0]
