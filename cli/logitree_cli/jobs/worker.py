"""Reads, scores and writes whole shards, with no pause between one and the next."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from logitree import InvalidRequestError
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.requests.columns import FlagError
from logitree_cli.jobs.requests.items import Entry, Items
from logitree_cli.jobs.requests.shards import Shard
from logitree_cli.jobs.scorer import Scorer
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.writers.atomic import AtomicOutput
from logitree_cli.jobs.writers.folder import Folder
from logitree_cli.jobs.writers.folder_records import Stamp, digest_of
from logitree_cli.options import JobOptions


class Finished(NamedTuple):
    name: str
    tally: Tally = Tally()
    failure: str = ""  # Why it could not be read, and so is not written.


class _Mark(NamedTuple):
    """What a batch is of. An empty one ends each shard."""

    shard: Shard
    stamp: Stamp
    is_array: bool = False
    is_end: bool = False
    failure: str = ""


class Worker:
    def __init__(
        self,
        options: JobOptions,
        items: Items,
        folder: Folder,
        scorer: Scorer,
        progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._options, self._items, self._folder = options, items, folder
        self._scorer, self._progress = scorer, progress

    @property
    def model(self) -> Identity:
        return self._scorer.model

    def finish(self, shards: Sequence[Shard]) -> Generator[Finished, None, None]:
        batches = (batch for shard in shards for batch in self._batches(shard))
        output = None
        with closing(self._scorer.answers(batches)) as answers, ExitStack() as drafts:
            for mark, answered in answers:
                output = output or drafts.enter_context(closing(self._open(mark)))
                output.write(answered)
                self._progress(len(answered.entries))
                if mark.is_end:
                    finished, output = self._end(mark, output), None
                    drafts.close()
                    yield finished

    def _batches(self, shard: Shard) -> Iterator[tuple[_Mark, Sequence[Entry]]]:
        mark, failure = _Mark(shard, stamp := Stamp.of(shard.location)), ""
        try:
            stamp = stamp._replace(digest=digest_of(shard.location))
            mark = _Mark(shard, stamp, self._items.source.is_array(shard))
            for batch in self._items.batches(self._items.read(shard)):
                yield mark, batch
        except (InvalidRequestError, OSError) as error:
            if not self._options.skips or isinstance(error, FlagError):
                raise
            is_named = isinstance(error, InvalidRequestError)
            failure = str(error) if is_named else f"{shard.location}: {error}"
        yield mark._replace(is_end=True, failure=failure), []

    def _open(self, mark: _Mark) -> AtomicOutput:
        return self._folder.open(mark.shard, mark.stamp, as_array=mark.is_array)

    def _end(self, mark: _Mark, output: AtomicOutput) -> Finished:
        if mark.failure:
            return Finished(mark.shard.name, failure=mark.failure)
        source, unused = self._items.source, not self._options.keep_input
        output.model = self.model
        output.finish(None if output.tally.rows else source.columns_of(mark.shard, unused=unused))
        return Finished(mark.shard.name, output.tally)
