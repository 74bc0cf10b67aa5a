"""What all that is written has in common."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from logitree_nodes.runtime.disk import try_writing, writing

ELSEWHERE = "pick another file with -o"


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
        with replacing(path) as draft:
            draft.write_bytes(data)


def keep_mode(old: Path, new: Path) -> None:
    """What was private stays so. Some file systems have no modes."""
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A file to write, which becomes `target` once it is whole and on disk."""
    target = Path(os.path.realpath(target))  # A link stays one.
    draft = target.with_name(f".{target.name}.draft")
    try:
        draft.touch()
        keep_mode(target, draft)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
