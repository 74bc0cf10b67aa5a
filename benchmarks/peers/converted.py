"""A folder that is written once and kept, such as a peer's own copy of the model."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory


def converted(folder: Path, write: Callable[[Path], object]) -> Path:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:  # So that none is left half done.
            (draft := Path(scratch, "draft")).mkdir()
            write(draft)
            draft.rename(folder)
    return folder
