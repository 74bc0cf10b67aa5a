"""The report, which is on the disk as far as it has come."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CheckError(Exception):
    """A failure whose message says it all."""


class Document:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.failed: list[str] = []
        self._path = path
        self._lines: list[str] = []
        self._errors: list[str] = []  # They wait for their section's end, so as to split no table.

    def add(self, *lines: str) -> None:
        self._lines += lines
        print(*lines, sep="\n", flush=True)
        self._save()

    def table(self, *headings: str) -> None:
        self.add("")
        self.row(*headings)
        self.add("|---" * len(headings) + "|")

    def row(self, *cells: object) -> None:
        self.add(f"| {' | '.join(map(str, cells))} |")

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        started = time.monotonic()
        self.add("", f"## {title}")
        with self.attempt(title):
            yield
        errors, self._errors = self._errors, []
        self.add(*errors, "", f"This took {time.monotonic() - started:.0f} s.")

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is recorded, and the report goes on."""
        try:
            yield
        except (Exception, SystemExit) as error:  # A peer's worker exits with its log.
            is_told = isinstance(error, CheckError | SystemExit)
            cause = str(error) if is_told else traceback.format_exc()
            self.failed.append(what)
            self._errors += ["", f"**FAILED: {what}**", "", "```text", cause.strip()[-6000:], "```"]
            self._save()

    def _save(self) -> None:
        self._path.write_text("\n".join([*self._lines, *self._errors, ""]), encoding="utf-8")
