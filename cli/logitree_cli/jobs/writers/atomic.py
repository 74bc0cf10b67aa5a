"""Results in a file that appears once it is finished: a folder's shard, or one in a store."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO, cast

from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.writers.drafts import Draft, WriteError
from logitree_cli.jobs.writers.layout import Layout
from logitree_cli.jobs.writers.stream import Chunk, Output
from logitree_nodes.runtime.disk import writing

ELSEWHERE = "pick another place with -o"

Publishing = Callable[[Output, int], AbstractContextManager[object]]


class AtomicOutput(Output):
    """It appears inside `publishing`, which is given its size once it is on disk."""

    def __init__(
        self,
        layout: Layout,
        target: Location,
        rejects: Location,
        publishing: Publishing = lambda *_: nullcontext(),
    ) -> None:
        super().__init__(layout)
        self._target, self._rejects_at, self._publishing = target, rejects, publishing
        self._drafts, self._packing = ExitStack(), ExitStack()
        self._refused: Draft | None = None

    @property
    def rejects_name(self) -> str:
        return str(self._rejects_at)

    def finish(self, copied: Any = None) -> None:
        with self._writing():
            self._rows.write(self._ending(copied))
            if not self._layout.format.is_lines:
                self._rows.flush()
                self._layout.format.convert(Path(self._rows.name), self.draft.file)
            self._packing.close()
            if self._refused:
                self._refused.seal()
            size = self.draft.seal()
        with self._publishing(self, size), self._writing():
            (self._refused.publish if self._refused else self._rejects_at.remove)()
            self.draft.publish()

    def close(self) -> None:
        for stack in self._packing, self._drafts:
            with suppress(OSError):
                stack.close()

    def advice(self) -> str:
        return f"{self._target} is not written"

    @cached_property
    def draft(self) -> Draft:
        """Nothing is made before it is needed, so an output that is never used needs no closing."""
        return self._new_draft(self._target)

    @cached_property
    def _rows(self) -> BinaryIO:
        if self._layout.format.is_lines:
            return self._packing.enter_context(self._layout.format.packing(self.draft.file))
        return cast(BinaryIO, self._drafts.enter_context(NamedTemporaryFile(prefix="logitree-")))

    def _store(self, chunk: Chunk) -> None:
        with self._writing():
            self._rows.write(chunk.data)
            if chunk.rejects:
                self._refused = self._refused or self._new_draft(self._rejects_at)
                self._refused.file.write(chunk.rejects)

    def _new_draft(self, target: Location) -> Draft:
        with self._writing():
            self._drafts.callback((draft := Draft(target)).close)
        return draft

    def _writing(self) -> AbstractContextManager[None]:
        return writing(str(self._target), ELSEWHERE, WriteError)
