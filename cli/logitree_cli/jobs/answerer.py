"""Batches of rows, answered by one model, several at a time."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from logitree import InvalidRequestError, Stats, TooLargeError
from logitree.blocking import LoopThread
from logitree.core.host import Host
from logitree_cli.jobs.batch import Requests
from logitree_cli.jobs.commands import COMMANDS
from logitree_cli.jobs.connecting import Against, connect
from logitree_cli.jobs.identity import Identity, Watch
from logitree_cli.jobs.outcomes import Outcome
from logitree_cli.jobs.pipeline import overlapped
from logitree_cli.jobs.readers.rows import Bad
from logitree_cli.jobs.requests.items import Entry, Item
from logitree_cli.options import JobOptions

T = TypeVar("T")


class Answered(NamedTuple):
    entries: Sequence[Entry]
    outcomes: Sequence[Outcome | Bad]
    stats: Stats


class Answerer:
    """`model` is what is known of the model so far. A reply of any other stops the run."""

    def __init__(self, options: JobOptions, host: Host, loop: LoopThread) -> None:
        host = host if options.against is None else Against(host, options)
        self._command, self._host, self._loop = COMMANDS[options.command], host, loop
        self._answer, self._watch = self._command.answering(host), Watch(host)
        self._skips = options.skips
        # A model in the process needs only enough to fill its passes. A server may have replicas.
        usual = self._command.in_flight * (1 if options.url is None else 2)
        self._in_flight: int = options.in_flight or usual
        self.model = loop.wait(Identity.of(host, options))

    def check(self, batches: Iterable[Sequence[Entry]]) -> None:
        deque(overlapped(batches, lambda x: self._loop.start(self._check(x)), self._in_flight), 0)

    def answers(
        self, batches: Iterable[tuple[T, Sequence[Entry]]]
    ) -> Generator[tuple[T, Answered], None, None]:
        """Each with the tag that it came with. Their `seconds` count no moment twice."""
        results = overlapped(batches, lambda x: self._loop.start(self._run(x[1])), self._in_flight)
        with closing(results):
            counted = time.perf_counter()
            for (tag, entries), (outcomes, stats, began) in results:
                began, counted = max(began, counted), time.perf_counter()
                yield tag, Answered(entries, outcomes, replace(stats, seconds=counted - began))

    async def _check(self, entries: Sequence[Entry]) -> None:
        with (batch := Requests([x for x in entries if isinstance(x, Item)])).naming_rows():
            await self._command.check(self._host, batch.requests)

    async def _run(self, entries: Sequence[Entry]) -> tuple[list[Outcome | Bad], Stats, float]:
        began, stats = time.perf_counter(), Stats()
        found: dict[int, Outcome | Bad] = {
            n: x for n, x in enumerate(entries) if isinstance(x, Bad)
        }
        left = {at: x for at, x in enumerate(entries) if isinstance(x, Item)}
        while left:
            with (batch := Requests(list(left.values()))).naming_rows():
                try:
                    results, stats = await self._answer(batch.requests)
                except (InvalidRequestError, TooLargeError) as error:
                    if not self._skips or error.index is None:
                        raise
                    at = list(left)[batch.owner(error.index)]
                    found[at] = left.pop(at).refused(error.cause)
                    continue
            self.model = await self._watch.check(self.model, stats.model_fingerprint)
            found |= zip(left, batch.outcomes(results), strict=True)
            break
        return [found[at] for at in range(len(entries))], stats, began


@contextmanager
def connected(options: JobOptions) -> Iterator[Answerer]:
    host = connect(options)
    loop = LoopThread(host.close)
    try:
        yield Answerer(options, host, loop)
    finally:
        loop.close()  # Which cancels the calls in flight.
