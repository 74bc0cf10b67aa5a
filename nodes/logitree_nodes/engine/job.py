"""The units of work: a job is one sequence, and an order is the jobs of one call.

The prefix that all of an order's jobs share is its stem, and the rest of a job is a branch.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from logitree_nodes.engine.blocks import Strand
from logitree_nodes.engine.tree import Path, shared_length
from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.runtime.node import Reply, Tensors
from logitree_nodes.scoring.rules import RowOptions
from logitree_nodes.scoring.summary import Summary


@dataclass(frozen=True)
class Question:
    """What a score needs of each row."""

    targets: Ints  # The id to read from each.
    options: RowOptions
    top: int
    summary: Summary  # Receives one entry per target.


@dataclass(eq=False)
class Job:
    tokens: Ints
    strands: list[Strand]
    output: Question | Floats  # Of the last rows. An array receives them whole, [rows, vocabulary].
    lease: bytes = b""  # With one, its slots stay held for the job that will extend it.
    paths: list[Path] = field(default_factory=list)  # Of the strands, from first pass to last.
    rows_read: int = 0
    tokens_computed: int = 0

    @property
    def chain(self) -> Strand:
        return self.strands[0]

    @property
    def first_row(self) -> int:
        rows = self.output.targets if isinstance(self.output, Question) else self.output
        return len(self.tokens) - len(rows)

    @property
    def done(self) -> bool:
        return self.first_row + self.rows_read == len(self.tokens)


class Order:
    def __init__(
        self, jobs: Iterable[Job], reply: Reply, outputs: Callable[[int], Tensors]
    ) -> None:
        # Sorting walks the call's prefix tree depth first: all that a job shares with later ones
        # is on the next one's path, so no token is computed twice however small the cache.
        self.jobs = deque(sorted(jobs, key=_depth_first))
        self.reply = reply
        self.passes = 0
        self._outputs = outputs
        self.stem = _shared(self.jobs[0], self.jobs[-1])
        self.longest = max(len(job.tokens) for job in self.jobs)
        self.branch = self.longest - len(self.stem)

    def pop_finished(self) -> list[Job]:
        """The jobs that are done, or all if the order was cancelled or failed."""
        finished = []
        while self.jobs and (self.jobs[0].done or self.reply.done()):
            finished.append(self.jobs.popleft())
        return finished

    def finish(self) -> None:
        self.reply.send(self._outputs(self.passes))


def _shared(first: Job, last: Job) -> Ints:
    """The prefix that these two share, and so all the jobs that sort between them."""
    ours, theirs = first.chain, last.chain
    return ours.keys[: shared_length(ours.keys, theirs.keys) if ours.scope == theirs.scope else 0]


def _depth_first(job: Job) -> tuple[bytes, bool, bytes]:
    keys, scope, _ = job.chain
    return scope.salt, scope.owner is None, keys.tobytes()
