"""`--summary FILE`"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from logitree_cli.jobs.writers.drafts import WriteError, check_target, write_whole
from logitree_nodes.runtime.disk import writing

FORMAT_VERSION = 1


class SummaryFile:
    """Is checked as it is named, since it is written only after all the work."""

    def __init__(
        self, path: Path | None, *others: Path | None, overwrite: bool, again: bool = False
    ) -> None:
        """With `again`, it may replace a summary: a folder's command may be run many times."""
        self._path = path
        if path:
            may_replace = overwrite or (again and is_summary(path))
            check_target(path, "--summary", *others, overwrite=may_replace)

    def write(self, summary: Mapping[str, Any]) -> None:
        if self._path:
            data = msgspec.json.encode({"format_version": FORMAT_VERSION, **summary})
            with writing(self._path, "pick another file with --summary", WriteError):
                write_whole(self._path, msgspec.json.format(data) + b"\n")


def is_summary(path: Path) -> bool:
    with suppress(OSError, msgspec.DecodeError):
        found = msgspec.json.decode(path.read_bytes() if path.is_file() else b"", type=dict)
        return found.keys() >= {"format_version", "measures", "shards"}
    return False
