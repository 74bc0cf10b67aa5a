"""Results in a file that appears whole or not at all, on any file system."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO, cast

from xxhash import xxh64_hexdigest

from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.writers.drafts import WriteError, keep_mode
from logitree_cli.jobs.writers.layout import Layout
from logitree_cli.jobs.writers.stream import Chunk, Output
from logitree_nodes.runtime.disk import writing

ELSEWHERE = "pick another place with -o"
_DRAFT = re.compile(r"/\.([0-9a-f]{16})\.[0-9a-f]{8}\.draft$")


class Draft:
    """Its name is its own, since a worker that Ray has given up on may still be writing."""

    def __init__(self, target: Location) -> None:
        self._target = target
        self._own = target.up() / f".{_mark(target)}.{secrets.token_hex(4)}.draft"
        self.file = self._own.create()
        if not target.remote:
            keep_mode(Path(target.path), Path(self._own.path))

    def seal(self) -> int:
        """Its size, once it is on disk."""
        self.file.close()
        if not self._own.remote:
            with Path(self._own.path).open("rb+") as file:
                os.fsync(file.fileno())
        return int(self._own.info().size)

    def publish(self) -> None:
        move = self._own.remote.move if self._own.remote else os.replace
        move(self._own.path, self._target.path)

    def close(self) -> None:
        """Unless it is published, it is gone."""
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            self._own.remove()


def drafts_of(targets: Iterable[Location], found: Iterable[Location]) -> Iterator[Location]:
    """Those that a killed process has left."""
    marks = set(map(_mark, targets))
    return (x for x in found if (own := _DRAFT.search(x.path)) and own[1] in marks)


def _mark(target: Location) -> str:
    """Nothing of its suffix, or a reader's glob could match a draft."""
    return xxh64_hexdigest(os.fsencode(target.path))


class AtomicOutput(Output):
    """It appears inside `publishing`, which is given its size once it is on disk."""

    def __init__(
        self,
        layout: Layout,
        target: Location,
        rejects: Location,
        publishing: Callable[["AtomicOutput", int], AbstractContextManager[None]] = lambda *_: (
            nullcontext()
        ),
    ) -> None:
        super().__init__(layout)
        self._publishing = publishing
        self._target, self._rejects_at = target, rejects
        self._drafts, self._packing = ExitStack(), ExitStack()
        self._refused: Draft | None = None
        with self._writing():
            self._draft = self._new_draft(target)
            if layout.format.is_lines:
                self._file = self._packing.enter_context(layout.format.packing(self._draft.file))
            else:
                waiting = NamedTemporaryFile(prefix="logitree-")  # noqa: SIM115
                self._file = cast(BinaryIO, self._drafts.enter_context(waiting))

    @property
    def rejects_name(self) -> str:
        return str(self._rejects_at)

    def finish(self, copied: Any = None) -> None:
        assert self._file
        with self._writing():
            self._file.write(self._ending(copied))
            if not self._layout.format.is_lines:
                self._file.flush()
                self._layout.format.convert(Path(self._file.name), self._draft.file)
            self._packing.close()
            if self._refused:
                self._refused.seal()
            size = self._draft.seal()
        with self._publishing(self, size), self._writing():
            (self._refused.publish if self._refused else self._rejects_at.remove)()
            self._draft.publish()

    def close(self) -> None:
        for stack in self._packing, self._drafts:
            with suppress(OSError):
                stack.close()

    def advice(self) -> str:
        return f"{self._target} is not written"

    def _store(self, chunk: Chunk) -> None:
        assert self._file
        with self._writing():
            self._file.write(chunk.data)
            if chunk.rejects:
                self._refused = self._refused or self._new_draft(self._rejects_at)
                self._refused.file.write(chunk.rejects)

    def _new_draft(self, target: Location) -> Draft:
        self._drafts.callback((draft := Draft(target)).close)
        return draft

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with writing(str(self._target), ELSEWHERE, WriteError):
            yield
