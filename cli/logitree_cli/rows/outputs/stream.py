"""Results as JSON Lines, to a stream, which cannot be resumed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import msgspec

from logitree import InvalidRequestError, Stats
from logitree_cli.rows.identity import Identity
from logitree_cli.rows.inputs.items import Item
from logitree_cli.rows.outcomes import Outcome
from logitree_cli.rows.outputs.drafts import ELSEWHERE, WriteError
from logitree_cli.rows.outputs.layout import Layout
from logitree_cli.rows.summary.tally import Tally
from logitree_nodes.runtime.disk import writing


class Output:
    def __init__(self, layout: Layout, file: BinaryIO | None = None) -> None:
        self._layout, self._file = layout, file
        self.tally, self.model = Tally(), Identity()

    @property
    def may_replace(self) -> bool:
        """Whether the run began with --overwrite, which one that resumes it leaves out."""
        return False

    def checked(self, items: Iterator[Item]) -> Iterator[Item]:
        return items

    def begin(self, command: str, model: Identity) -> None:
        """Takes what tells this run from another on the same rows."""
        self.model = model

    def skip_done(self, items: Iterator[Item]) -> Iterator[Item]:
        return items

    def write(self, batch: Sequence[Item], outcomes: Sequence[Outcome], stats: Stats) -> None:
        lines, tally = list[bytes](), Tally(stats=stats)
        for index, (item, outcome) in enumerate(zip(batch, outcomes, strict=True), self.tally.rows):
            if self._layout.is_first:  # Its earlier rows lack these.
                outcome = outcome._replace(by_method={})
            try:
                rows = list(self._layout.rows(item, outcome, index))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{item.place}: {error}") from None
            for row in rows:
                lines.append(msgspec.json.encode(row) + b"\n")
                self._check(item, len(lines) - 1, lines[-1])
            tally += Tally.of(item, outcome)
        self._store(batch, lines, self.tally + tally)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass

    def advice(self) -> str:
        return f"Rows written before it stopped: {self.tally.rows}"

    def _check(self, item: Item, at: int, line: bytes) -> None:
        """`at` counts the batch's lines."""

    def _store(self, batch: Sequence[Item], lines: Sequence[bytes], tally: Tally) -> None:
        file = self._file or sys.stdout.buffer
        try:
            with writing(file.name if self._file else "standard output", ELSEWHERE, WriteError):
                file.write(b"".join(lines))
                self.tally = tally
                file.flush()
        except WriteError:
            discard(file)
            raise


def discard(file: BinaryIO) -> None:
    """Bytes that could not be written stay in its buffer, and would fail again as Python exits."""
    with suppress(OSError):
        file.close()
