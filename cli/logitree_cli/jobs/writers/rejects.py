"""`--on-error skip`: a line of JSON for each bad row."""

import os
from pathlib import Path
from typing import Any

import msgspec

from logitree_cli.jobs.readers.rows import Bad
from logitree_cli.jobs.writers.drafts import WriteError, check_target, is_stream
from logitree_nodes.runtime.disk import writing

FORMAT_VERSION = 1

SUFFIX = ".rejects"  # No glob for data matches it.


def encode(bad: Bad, index: int) -> bytes:
    own = {"i": index, "place": bad.place, "cause": bad.cause, "row": bad.content}
    return msgspec.json.encode(_readable(own | {"format_version": FORMAT_VERSION})) + b"\n"


def _readable(value: Any) -> Any:
    r"""A wrong byte is written as `\xff`."""
    if isinstance(value, dict):
        return {_readable(name): _readable(x) for name, x in value.items()}
    if isinstance(value, list):
        return list(map(_readable, value))
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return value


class Rejects:
    """A file that grows as the results do, and exists only if it has a row."""

    def __init__(self, path: Path, *others: Path | None, may_replace: bool) -> None:
        check_target(path, "--rejects", *others, overwrite=may_replace)
        self.path = path

    def append(self, size: int, data: bytes) -> None:
        """After its first `size` bytes, since a run that was killed may have written more."""
        with writing(self.path, "pick another file with --rejects", WriteError):
            if is_stream(self.path):
                self.path.write_bytes(data)
            elif not (size or data):
                self.path.unlink(missing_ok=True)
            elif data or not self.path.exists() or self.path.stat().st_size != size:
                self._extend(size, data)

    def _extend(self, size: int, data: bytes) -> None:
        with self.path.open("ab") as file:
            if file.tell() < size:
                raise WriteError(f"{self.path} has lost rows: pass --overwrite to start again")
            file.truncate(size)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
