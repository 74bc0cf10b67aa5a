"""The system's errors in reading and writing, as messages that name the file and the remedy."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from logitree_nodes.runtime.node import ModelError

_TO_READ = {
    errno.ENOENT: "export or download it again",
    errno.EACCES: "give this user the right to read it",
    errno.EISDIR: "put the file in that folder's place",
    errno.ENOTDIR: "check the path",
    errno.ENAMETOOLONG: "check the path",
    errno.ELOOP: "mend its link",
}
_TO_WRITE = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "free some space"),
    **dict.fromkeys([errno.EACCES, errno.EPERM], "give this user the right to write there"),
    **dict.fromkeys([errno.EEXIST, errno.ENOTDIR], "move the file that stands in a folder's place"),
    **dict.fromkeys([errno.EISDIR, errno.ENOTEMPTY], "move the folder that is in the way"),
    errno.ENOENT: "make its folder",
    errno.EROFS: "mount that disk for writing",
    errno.ENAMETOOLONG: "shorten the name",
    errno.ELOOP: "mend its link",
    errno.EBUSY: "name a place inside that mount point",
}


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """`path` is named unless the error knows better."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        remedy = _TO_READ.get(error.errno, "check its disk, and try again")
        raise ModelError(
            f"cannot read {error.filename or path} ({os.strerror(error.errno)}): {remedy}"
        ) from None


@contextmanager
def writing(path: Path | str, otherwise: str, kind: type[Exception] = ModelError) -> Iterator[None]:
    """`path` is what the user knows: the file that fails is often a draft."""
    try:
        yield
    except OSError as error:
        if not error.errno or error.errno == errno.EPIPE:  # Explained already, or no failure.
            raise
        raise kind(cannot_write(path, error.errno, otherwise)) from None


def cannot_write(path: Path | str, number: int, otherwise: str) -> str:
    remedy = _TO_WRITE.get(number, "check its disk")
    return f"cannot write to {path} ({os.strerror(number)}): {remedy}, or {otherwise}"


def try_writing(path: Path) -> None:
    """Raises now what making `path` would raise after the work."""
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()


def cache_root() -> Path:
    try:
        if not (root := os.environ.get("LOGITREE_CACHE")):
            root = f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/logitree"
    except RuntimeError:
        raise ModelError("this user has no home folder for the cache: set LOGITREE_CACHE") from None
    return Path(root).absolute()


def stamp(path: Path) -> tuple[int, ...]:
    """Changes with a file. `cp -p` and `rsync` can keep its size and mtime, but not its ctime."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
