"""Who else is writing into a folder. A lock ends with its process, however that ends."""

import errno
import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from logitree_cli.jobs.locations import Location

_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


@contextmanager
def exclusive(at: Location) -> Iterator[bool]:
    """Gives False on an object store, and on any other file system that has no locks."""
    with _file(at) as lock:
        yield lock(fcntl.LOCK_EX)


@contextmanager
def among_writers(at: Location) -> Iterator[Callable[[], bool]]:
    """Gives a way to ask whether there are others, for use inside an `exclusive` lock."""

    def has_company() -> bool:
        try:
            lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            lock(fcntl.LOCK_SH)
        return False

    with _file(at) as lock:
        lock(fcntl.LOCK_SH)
        yield has_company


@contextmanager
def _file(at: Location) -> Iterator[Callable[[int], bool]]:
    def lock(kind: int) -> bool:
        try:
            fcntl.flock(file, kind)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            return False
        return True

    if at.remote:
        yield lambda _: False
        return
    (path := Path(at.path)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        yield lock
