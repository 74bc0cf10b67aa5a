"""What the cache of builds holds, and what may go. Beside a build's folder, its `home`, lie a note
of its source, a lock for building it, and a lock for using it."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from logitree_nodes.builds.identity import Identity
from logitree_nodes.runtime import locks
from logitree_nodes.runtime.card import CARD_FILE
from logitree_nodes.runtime.disk import cache_root

_HOMES = "v[0-9]*/*-" + "[0-9a-f]" * 12


class Note(msgspec.Struct):
    """What a build was made from. Of a LoRA and its base, one may be in the Hub's cache."""

    identity: Identity
    folder: bytes
    base: bytes


class Stored(NamedTuple):
    home: Path
    size: int
    days: float  # Since its last use.
    source: Path | None  # Unless it is on the Hub, or not known.
    is_orphan: bool  # Its source is gone, or it was never finished.


def beside(home: Path, kind: str) -> Path:
    return home.with_name(f"{home.name}.{kind}")


def note_of(home: Path) -> Note | None:
    with suppress(OSError, UnicodeError, msgspec.DecodeError):
        return msgspec.json.decode(beside(home, "source").read_bytes(), type=Note)
    return None


def mark_used(home: Path) -> None:
    with suppress(OSError):  # A cache that is read-only still serves.
        os.utime(home)


@contextmanager
def in_use(build: Path) -> Iterator[None]:
    """Keeps it from being pruned: a host reads its files again when it starts another process."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(locks.shared(beside(build.parent, "use")))
        stack.callback(mark_used, build.parent)
        yield


def stored_builds() -> list[Stored]:
    """The one that was used last comes first."""
    found = []
    for home in filter(Path.is_dir, cache_root().glob(_HOMES)):
        with suppress(FileNotFoundError):  # Another process is building or pruning it.
            found.append(_stored(home))
    return sorted(found, key=lambda own: own.days)


def remove(home: Path) -> bool:
    """False if a process is building or using it."""
    with ExitStack() as stack:
        try:
            for kind in "lock", "use":
                file = stack.enter_context(beside(home, kind).open("ab"))
                locks.lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        with suppress(FileNotFoundError):
            shutil.rmtree(home)
        for kind in "source", "use", "lock":
            beside(home, kind).unlink(missing_ok=True)
    return True


def _is_gone(path: Path) -> bool:
    """What this user may not see is not."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _stored(home: Path) -> Stored:
    size = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    days = (time.time() - home.stat().st_mtime) / 86_400
    source, is_orphan = None, not any(home.glob(f"[!.]*/{CARD_FILE}"))
    if note := note_of(home):
        source, base = (Path(os.fsdecode(x)) for x in (note.folder, note.base))
        files = [source / name for name in note.identity.weights]
        files += [base / name for name in note.identity.base.weights] if note.identity.base else []
        is_orphan |= any(map(_is_gone, files))
        source = files[0] if files and files[0].suffix == ".gguf" else source
    return Stored(home, size, days, source, is_orphan)
