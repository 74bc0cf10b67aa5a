"""Reads, scores and writes one output after another, with no pause between them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from logitree import InvalidRequestError
from logitree_cli.jobs.answerer import Answerer
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.requests.columns import FlagError
from logitree_cli.jobs.requests.items import Entry, Items
from logitree_cli.jobs.requests.shards import Shard
from logitree_cli.jobs.requests.source import Source
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.writers.stream import Output
from logitree_cli.options import JobOptions

Open = Callable[[Source, Shard | None], Output]
"""Gives the output of a shard. With None, all the input goes to one."""


class Finished(NamedTuple):
    name: str
    tally: Tally = Tally()
    failure: str = ""  # Why it could not be read, and so is not written.


class _End(NamedTuple):
    """Follows an output's last batch."""

    shard: Shard | None
    output: Output | None
    failure: str


class Worker:
    def __init__(
        self,
        options: JobOptions,
        items: Items,
        answerer: Answerer,
        progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._options, self._items, self._answerer, self._progress = (
            options,
            items,
            answerer,
            progress,
        )

    @property
    def model(self) -> Identity:
        return self._answerer.model

    def finish(self, shards: Sequence[Shard | None], open: Open) -> Generator[Finished, None, None]:
        batches = (batch for shard in shards for batch in self._batches(shard, open))
        with closing(self._answerer.answers(batches)) as answers, ExitStack() as unfinished:
            for tag, answered in answers:
                if output := tag.output if isinstance(tag, _End) else tag:
                    unfinished.pop_all()
                    unfinished.callback(output.close)
                    output.model = self.model
                if isinstance(tag, _End):
                    finished = self._end(*tag)
                    unfinished.close()
                    yield finished
                else:
                    tag.write(answered)
                    self._progress(len(answered.entries))

    def _batches(
        self, shard: Shard | None, open: Open
    ) -> Iterator[tuple[Output | _End, Sequence[Entry]]]:
        items, output, failure = self._items, None, ""
        try:
            output = open(items.source, shard)
            for batch in items.batches(output.skip_done(output.checked(items.read(shard)))):
                yield output, batch
        except (InvalidRequestError, OSError) as error:
            if not (shard and self._options.skips) or isinstance(error, FlagError):
                raise
            is_named = isinstance(error, InvalidRequestError)
            failure = str(error) if is_named else f"{shard.location}: {error}"
        yield _End(shard, output, failure), []

    def _end(self, shard: Shard | None, output: Output | None, failure: str) -> Finished:
        name, unused = shard.name if shard else "", not self._options.keep_input
        if failure or not output:
            return Finished(name, failure=failure)
        if shard and not output.tally.rows:
            output.finish(self._items.source.columns_of(shard, unused=unused))
        else:
            output.finish()
        return Finished(name, output.tally)
