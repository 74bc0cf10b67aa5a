"""A corpus into a folder, shard for shard: in this process, or on Ray."""

import reprlib
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import NamedTuple, Protocol

from tqdm import tqdm

from logitree import InvalidRequestError
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.requests.items import Items
from logitree_cli.jobs.requests.shards import Corpus, Shard, part
from logitree_cli.jobs.scorer import connected
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.worker import Finished, Worker
from logitree_cli.jobs.writers.folder import Folder
from logitree_cli.options import JobOptions
from logitree_cli.terminal import shown


class Workers(Protocol):
    @property
    def model(self) -> Identity: ...

    def finish(self, shards: Sequence[Shard]) -> Generator[Finished, None, None]:
        """Writes each, and says so, in any order."""


class Done(NamedTuple):
    tally: Tally  # Of earlier runs' shards too.
    model: Identity
    rejects: str
    shards: int
    failures: list[str]


class Job:
    """Once it is made, all is checked that can be without a model."""

    def __init__(self, options: JobOptions, corpus: Corpus, notices: Notices) -> None:
        self._options, self._notices = options, notices
        self._corpus = corpus._replace(is_one_file=False)  # So that a row's place names its file.
        self._items, self._folder = Items(options, self._corpus, notices), Folder(options)
        self._own = part(self._corpus, options.shard, may_be_empty=True).shards
        names = {shard.name for shard in self._own}
        self._plan = self._folder.plan(self._own, [x for x in corpus.shards if x.name not in names])

    def run(self) -> Done:
        plan, failures = self._plan, list[str]()
        tally, count = plan.tally, len(self._own) - len(plan.missing)
        if count:
            _say(f"Shards that {self._folder.location} has already: {count} of {len(self._own)}")
        if plan.changed:
            _say(f"Shards whose input or output has changed, and are done again: {plan.changed}")
        if plan.strays and not self._options.overwrite:
            self._notices(
                f"Shards that {self._folder.location} has from other inputs, and that are not in "
                f"this summary: {reprlib.repr(plan.strays)}"
            )
        with self._workers() as workers, self._folder.claimed(plan, self._own, workers.model):
            try:
                with closing(workers.finish(plan.missing)) as finishing:
                    for finished in finishing:
                        if finished.failure:
                            failures.append(finished.failure)
                        tally, count = tally + finished.tally, count + (not finished.failure)
                        _say(finished.failure or self._line(finished, count))
            except BaseException as error:
                error.add_note(self._advice(count, error))
                raise
        return Done(tally, workers.model, f"{self._folder.rejects}/", count, failures)

    def _workers(self) -> AbstractContextManager[Workers]:
        if self._options.ray is None:
            return self._here()
        from logitree_cli.jobs.cluster import cluster

        return cluster(self._options, self._corpus, self._folder, self._notices)

    @contextmanager
    def _here(self) -> Iterator[Workers]:
        with ExitStack() as stack:
            scorer = stack.enter_context(connected(self._options))
            bar = stack.enter_context(tqdm(unit=" rows", disable=None, leave=False))
            yield Worker(self._options, self._items, self._folder, scorer, bar.update)

    def _line(self, finished: Finished, count: int) -> str:
        own = finished.tally
        written = f"{own.rows - own.dropped} of {own.read} rows written"
        return f"Shard {count} of {len(self._own)}, {finished.name}: {written}"

    def _advice(self, count: int, error: BaseException) -> str:
        may_skip = type(error) is InvalidRequestError and not self._options.skips
        return (
            f"Shards that are finished: {count} of {len(self._own)}. The same command goes on"
            + ", without --overwrite" * bool(self._options.overwrite and count)
            + ". With --on-error skip, it sets bad rows aside" * may_skip
        )


def _say(line: str) -> None:
    tqdm.write(shown(line), file=sys.stderr)
