"""Locks between processes. One ends with its process, however that ends."""

import errno
import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def lock(file: IO[bytes], kind: int) -> bool:
    """False on a file system that has no locks."""
    try:
        fcntl.flock(file, kind)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


@contextmanager
def exclusive(path: Path, before_waiting: Callable[[], object] = lambda: None) -> Iterator[bool]:
    """Tells whether the file system has locks."""
    with _opened(path) as file:
        try:
            is_held = lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            is_held = lock(file, fcntl.LOCK_EX)
        yield is_held


@contextmanager
def shared(path: Path) -> Iterator[Callable[[], bool]]:
    """Gives a way to ask whether others hold it too, for use inside an `exclusive` lock."""

    def has_company() -> bool:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            lock(file, fcntl.LOCK_SH)
        return False

    with _opened(path) as file:
        lock(file, fcntl.LOCK_SH)
        yield has_company


def _opened(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("ab+")
