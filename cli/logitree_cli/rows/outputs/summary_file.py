"""`--summary FILE`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from logitree_cli.rows.outputs.drafts import WriteError, check_target, write_whole
from logitree_nodes.runtime.disk import writing

FORMAT_VERSION = 1


class SummaryFile:
    """Is checked as it is named, since it is written only after all the work."""

    def __init__(self, path: Path | None, *others: Path | None, overwrite: bool) -> None:
        self._path = path
        if path:
            check_target(path, "--summary", *others, overwrite=overwrite)

    def write(self, summary: Mapping[str, Any]) -> None:
        if self._path:
            data = msgspec.json.encode({"format_version": FORMAT_VERSION, **summary})
            with writing(self._path, "pick another file with --summary", WriteError):
                write_whole(self._path, msgspec.json.format(data) + b"\n")
