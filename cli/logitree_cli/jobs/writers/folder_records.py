"""What a folder of results records: one run, and where each of its shards came from."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from xxhash import xxh3_128

from logitree_cli.jobs.commands import COMMANDS
from logitree_cli.jobs.identity import AFRESH, Identity
from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.requests.items import SHAPING
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.writers.drafts import Draft
from logitree_cli.jobs.writers.record import decoded
from logitree_cli.options import JobOptions

FORMAT_VERSION = 2
"""Format 1 has no record of the whole folder, and a shard's has no `digest` or `inode_changed`."""

UNFINISHED = -1
"""The size of a shard while it is being put in place."""

_READING = "column", "columns", "format", "encoding", "sheet", "no_quoting", "gold_from"


class Run(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]  # The command, and the flags that its results depend on.
    model: Identity

    @classmethod
    def of(cls, data: bytes, at: Location) -> Self:
        return decoded(data, cls, FORMAT_VERSION, at)

    @property
    def is_older(self) -> bool:
        return self.format_version < FORMAT_VERSION

    def refusal(self, settings: dict[str, Any], model: Identity | None) -> str:
        """Why another may not add to its results, if there is a reason."""
        for name in self.settings | settings:
            if (was := self.settings.get(name)) != settings.get(name):
                return f"was made {_with(name, was)}: do the same, or {AFRESH}"
        return "" if model is None else self.model.refusal(model)


class Stamp(NamedTuple):
    """Of an input, from before it is read."""

    source: tuple[int, int]  # Its size, and when it was changed.
    inode_changed: int = 0  # Which no copy or download can set.
    digest: str = ""

    @classmethod
    def of(cls, location: Location) -> Self:
        info, path = location.info(), Path(location.path)
        inode_changed = path.stat().st_ctime_ns if not location.remote and path.exists() else 0
        return cls((info.size or 0, info.mtime_ns or 0), inode_changed)


class ShardRecord(Run, frozen=True, kw_only=True):
    origin: str  # The input's path.
    source: tuple[int, int]
    inode_changed: int = 0
    digest: str = ""
    size: int
    tally: Tally

    def is_of(self, location: Location) -> bool:
        """Whether that is its input, even if it has changed there, or has been moved or copied."""
        if self.origin == os.path.normpath(location.path):
            return True
        if self.digest:
            return self.digest == digest_of(location)
        was = replace(location, path=self.origin)
        is_moved = not was.exists() or was.real() == location.real()
        return is_moved and Stamp.of(location).source == self.source

    def is_current(self, location: Location) -> bool:
        """For a location that it `is_of`. One that is out of reach has not changed."""
        if not location.exists() or self.origin != os.path.normpath(location.path):
            return True
        if (now := Stamp.of(location)).source != self.source:
            return False
        is_untouched = now.inode_changed == self.inode_changed
        return is_untouched or not self.digest or self.digest == digest_of(location)


def digest_of(location: Location) -> str:
    """None of a pipe, which can be read only once."""
    if not (location.remote or Path(location.path).is_file()):
        return ""
    with location.open() as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def settings_of(options: JobOptions) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in (*SHAPING, *_READING)}
    # Without its flag, a setting's column is either used or refused, so naming it changes nothing.
    named = {(x, x) for x in COMMANDS[options.command].settings if x not in options.fields}
    given["column"] = tuple(pair for pair in options.column if pair not in named)
    settings = {"command": options.command} | dict(sorted(options.fields.items()))
    settings |= {name: x for name, x in given.items() if x is not False and x not in (None, ())}
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])


def stored(at: Location) -> bytes:
    """Empty if there is none."""
    if not at.exists():
        return b""
    with at.open() as file:
        return file.read() or b" "


@contextmanager
def sealed(record: Run, at: Location) -> Iterator[Draft]:
    """On disk, so that publishing it takes no room."""
    with closing(draft := Draft(at)):
        draft.file.write(msgspec.json.encode(record))
        draft.seal()
        yield draft


def _with(setting: str, value: object) -> str:
    if setting == "command":
        return f"by `{value}`"
    flag = f"--{setting.replace('_', '-')}"
    if isinstance(value, list):
        return f"with another {flag}"
    return (
        f"without {flag}" if value is None else f"with {flag}" + f" {value}" * (value is not True)
    )
