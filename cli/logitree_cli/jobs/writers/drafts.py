"""Files that appear whole or not at all, on any file system."""

import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh64_hexdigest

from logitree_cli.jobs.locations import Location
from logitree_nodes.runtime.disk import try_writing, writing

ELSEWHERE = "pick another file with -o"
_DRAFT = re.compile(r"/\.([0-9a-f]{16})\.[0-9a-f]{8}\.draft$")


class WriteError(OSError):
    pass


def is_stream(path: Path) -> bool:
    """A pipe or a device, which is written as it is. Raises if nothing can be written there."""
    if path.is_dir() or not path.parent.is_dir():
        raise NotADirectoryError(f"{path} must name a file in a folder that exists")
    return path.exists() and (not path.is_file() or path.parent == Path("/dev"))


def check_target(path: Path, flag: str, *others: Path | None, overwrite: bool) -> None:
    """Raises now what `write_whole` would after the work, or if it would destroy something."""
    with writing(path, elsewhere := f"pick another file with {flag}", WriteError):
        if is_stream(path):
            return
        if os.path.realpath(path) in [os.path.realpath(other) for other in others if other]:
            raise FileExistsError(f"{path} is another of the command's files: {elsewhere}")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists: pass --overwrite to replace it")
        try_writing(path)


def write_whole(path: Path, data: bytes) -> None:
    if is_stream(path):
        with path.open("ab") as file:
            file.write(data)
    else:
        with replacing(path) as file:
            file.write(data)


def keep_mode(old: Path, new: Path) -> None:
    """What was private stays so. Some file systems have no modes."""
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)


class Draft:
    """A file that becomes its target once it is whole and on disk, or else is gone."""

    def __init__(self, target: Location, name: str = "") -> None:
        """By default its name is its own: a worker that Ray has given up on may still write."""
        self._target = target
        self._own = target.up() / (name or f".{_mark(target)}.{secrets.token_hex(4)}.draft")
        self.file = self._own.create()
        if not target.remote:
            keep_mode(Path(target.path), Path(self._own.path))

    def seal(self) -> int:
        """Its size, once it is on disk."""
        self.file.close()
        if self._own.remote:
            return int(self._own.info().size)
        with Path(self._own.path).open("rb+") as file:
            os.fsync(file.fileno())
            return file.seek(0, os.SEEK_END)

    def publish(self) -> None:
        move = self._own.remote.move if self._own.remote else os.replace
        move(self._own.path, self._target.path)

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            self._own.remove()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """For a file with one writer, whose next draft then takes the place of one that a kill left."""
    target = Path(os.path.realpath(path))  # A link stays one.
    with closing(draft := Draft(Location.local(target), f".{target.name}.draft")):
        yield draft.file
        draft.seal()
        draft.publish()


def drafts_of(targets: Iterable[Location], found: Iterable[Location]) -> Iterator[Location]:
    """Those that a killed process has left."""
    marks = set(map(_mark, targets))
    return (x for x in found if (own := _DRAFT.search(x.path)) and own[1] in marks)


def _mark(target: Location) -> str:
    """Nothing of its suffix, or a reader's glob could match a draft."""
    return xxh64_hexdigest(os.fsencode(target.path))
