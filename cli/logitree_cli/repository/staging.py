"""Changes several folders of a repository, so that neither a failure nor a kill loses a file.

All is written aside and then moved into place, so no file that a server has open is changed.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from logitree_nodes.builds.store import sync_files


class Staging:
    """A draft is laid out as the repository is: with whole new models, or with version folders.

    Once it is complete it is renamed, and from then on what is in it is what is left to move.
    """

    def __init__(self, repository: Path, aside: Path) -> None:
        self._repository, self._aside = repository, aside
        self._ready = aside / "ready"
        self._moved: list[tuple[Path, Path]] = []

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A folder to write in, which is moved into place at the end."""
        self._aside.mkdir(exist_ok=True)
        (draft := self._spare_name()).mkdir()
        yield draft
        sync_files(draft)
        self._move(draft, self._ready)
        self._move_in()
        self._move(self._ready, self._spare_name())

    def recover(self) -> None:
        """After a kill. If this fails, all is kept for another try."""
        if self._ready.exists():
            self._move_in()
        shutil.rmtree(self._aside)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """If a move cannot be undone, all is kept for `recover`."""
        for source, target in reversed(self._moved) if failure else ():
            if os.path.lexists(target):
                target.rename(source)
        shutil.rmtree(self._aside, ignore_errors=True)

    def _move_in(self) -> None:
        for model in sorted(self._ready.iterdir()):
            for new in [model] if (model / "config.pbtxt").exists() else list(model.iterdir()):
                if os.path.lexists(place := self._repository / new.relative_to(self._ready)):
                    self._move(place, self._spare_name())
                self._move(new, place)

    def _spare_name(self) -> Path:
        return Path(mkdtemp(dir=self._aside), "folder")

    def _move(self, source: Path, target: Path) -> None:
        self._moved.append((source, target))  # First, since Ctrl-C may come between the two.
        source.rename(target)
