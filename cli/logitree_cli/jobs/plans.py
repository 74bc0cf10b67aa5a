"""What is left to do, and where it goes: all the input to one output, or each shard to its own."""

import reprlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

from logitree import InvalidRequestError
from logitree_cli.jobs.answerer import Answerer
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.requests.items import Items
from logitree_cli.jobs.requests.shards import Corpus, Shard, part
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.worker import Finished, Open
from logitree_cli.jobs.writers.drafts import WriteError
from logitree_cli.jobs.writers.folder import Folder
from logitree_cli.jobs.writers.opening import local_files, open_output
from logitree_cli.options import JobOptions
from logitree_cli.terminal import shown

_CHECKED_BYTES = 1 << 26


class Plan(ABC):
    """Once it is made, all is checked that can be without a model."""

    items: Items
    missing: Sequence[Shard | None]
    open: Open
    tally: Tally  # Of earlier runs' rows too.
    rejects: str
    may_replace = False  # Its summary.
    failures: Sequence[str] = ()

    @abstractmethod
    def claimed(self, model: Identity) -> AbstractContextManager[None]:
        """Raises unless that model may add to what is there."""

    @abstractmethod
    def add(self, finished: Finished) -> None: ...

    @abstractmethod
    def advice(self, error: BaseException) -> str: ...

    def count_rows(self) -> int | None:
        """If they are few enough to be checked before the work."""
        return None

    def check_rows(self, answerer: Answerer) -> None:  # noqa: B027
        pass

    def counts(self) -> dict[str, Any]:
        """For its summary."""
        return {}

    def close(self) -> None:  # noqa: B027
        pass


class OneOutput(Plan):
    """A small file is checked first: a bad row is found before a model is even fetched, and one
    that the model refuses before hours of work. All else is checked as it is read."""

    def __init__(self, options: JobOptions, corpus: Corpus, notices: Notices) -> None:
        self._options, self._corpus = options, part(corpus, options.shard)
        self.items = Items(options, self._corpus, notices)
        self._output = output = open_output(options, self._corpus)
        self.missing, self.open, self.tally = [None], lambda *_: output, output.tally
        self.rejects, self.may_replace, self._rows = output.rejects_name, output.may_replace, 0

    def count_rows(self) -> int | None:
        files, (shards, is_one_file) = local_files(self._corpus), self._corpus
        if not (self.items.source.can_repeat and is_one_file) or len(files) < len(shards):
            return None
        if self._options.skips or sum(x.stat().st_size for x in files) > _CHECKED_BYTES:
            return None
        self._rows = sum(1 for _ in self._output.checked(self.items.keeping()))
        return self._rows

    def claimed(self, model: Identity) -> AbstractContextManager[None]:
        self._output.begin(self._options.command, model)
        return nullcontext()

    def check_rows(self, answerer: Answerer) -> None:
        answerer.model, items = self._output.model, self.items
        if self._rows:
            answerer.check(items.batches(self._output.skip_done(items.read())))

    def add(self, finished: Finished) -> None:
        self.tally = finished.tally

    def advice(self, error: BaseException) -> str:
        return "" if isinstance(error, WriteError) else self._output.advice()  # It has its own.

    def close(self) -> None:
        self._output.close()


class OutputForEach(Plan):
    def __init__(self, options: JobOptions, corpus: Corpus, notices: Notices) -> None:
        corpus = corpus._replace(is_one_file=False)  # So that a row's place names its file.
        self._options, self._notices, self._folder = options, notices, Folder(options)
        self.items, self.open = Items(options, corpus, notices), self._folder.open
        self._own = part(corpus, options.shard, may_be_empty=True).shards
        names = {shard.name for shard in self._own}
        self._left = self._folder.plan(self._own, [x for x in corpus.shards if x.name not in names])
        self.missing, self.tally = self._left.missing, self._left.tally
        self.rejects, self._count = f"{self._folder.rejects}/", len(self._own) - len(self.missing)

    @contextmanager
    def claimed(self, model: Identity) -> Iterator[None]:
        left, place = self._left, self._folder.location
        if self._count:
            _say(f"Shards that {place} has already: {self._count} of {len(self._own)}")
        if left.changed:
            _say(f"Shards whose input or output has changed, and are done again: {left.changed}")
        if left.strays and not self._options.overwrite:
            self._notices(
                f"Shards that {place} has from other inputs, and that are not in this summary: "
                f"{reprlib.repr(left.strays)}"
            )
        with self._folder.claimed(left, self._own, model):
            yield

    def add(self, finished: Finished) -> None:
        name, own, failure = finished
        self.failures = [*self.failures, failure] if failure else self.failures
        self.tally, self._count = self.tally + own, self._count + (not failure)
        written = f"{own.rows - own.dropped} of {own.read} rows written"
        _say(failure or f"Shard {self._count} of {len(self._own)}, {name}: {written}")

    def advice(self, error: BaseException) -> str:
        may_skip = type(error) is InvalidRequestError and not self._options.skips
        return (
            f"Shards that are finished: {self._count} of {len(self._own)}. The same command goes on"
            + ", without --overwrite" * bool(self._options.overwrite and self._count)
            + ". With --on-error skip, it sets bad rows aside" * may_skip
        )

    def counts(self) -> dict[str, Any]:
        return {"shards": self._count, "failed_shards": self.failures}


def _say(line: str) -> None:
    tqdm.write(shown(line), file=sys.stderr)
