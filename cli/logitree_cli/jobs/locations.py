"""A file or a folder: on this machine, or on any file system that pyarrow has a URI for."""

import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self, cast
from urllib.parse import quote, urlsplit

from logitree import InvalidRequestError

_URI = re.compile(r"[a-z][a-z0-9+]*://")
_BUFFER = 1 << 23  # Each read of an object store is a request.


@dataclass(frozen=True)
class Location:
    name: str  # To show. It has no password.
    path: str  # Absolute, so that it means the same to another process.
    remote: Any = None

    @classmethod
    def of(cls, text: str) -> Self:
        if not _URI.match(text):
            return cls.local(Path(text))
        from pyarrow import fs  # It takes a while, so a run on one file does without.

        name = re.sub(r"(?<=://)[^/]*@|\?.*", "", text).rstrip("/")
        try:
            parts = urlsplit(text, allow_fragments=False)
            uri = text.replace(parts.path, quote(parts.path, safe="/%*@"), 1)
            system, path = fs.FileSystem.from_uri(uri)
        except (ValueError, NotImplementedError, ImportError) as error:
            cause = str(error).replace(text, name)[:300]
            raise InvalidRequestError(f"cannot open {name}: {cause}") from None
        return cls(name, path.rstrip("/"), None if system.type_name == "local" else system)

    @classmethod
    def local(cls, path: Path) -> Self:
        return cls(str(path), str(path.absolute()))

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, below: str) -> Self:
        name = below if self.name == "." else f"{self.name.rstrip('/')}/{below}"
        return replace(self, name=name, path=f"{self.path.rstrip('/')}/{below}")

    def plus(self, suffix: str) -> Self:
        return replace(self, name=self.name + suffix, path=self.path + suffix)

    def up(self, levels: int = 1) -> Self:
        name, path = (x.split("/")[: -levels or None] for x in (self.name, self.path))
        shown = "/".join(name) or ("/" if name else ".")
        return replace(self, name=shown, path="/".join(path) or "/")

    @property
    def system(self) -> Any:
        from pyarrow.fs import LocalFileSystem

        return self.remote or LocalFileSystem()

    def exists(self) -> bool:
        return self.info().type.name != "NotFound" if self.remote else os.path.exists(self.path)  # noqa: PTH110

    def is_folder(self) -> bool:
        return self.info().type.name == "Directory" if self.remote else os.path.isdir(self.path)  # noqa: PTH112

    def info(self) -> Any:
        with _utf_8_names():
            return self.system.get_file_info(self.path)

    def files(self) -> list[str]:
        """The paths from a folder to all the files below it."""
        from pyarrow.fs import FileSelector

        if not self.remote:  # pyarrow would hide a link that leads nowhere, and go round a loop.
            return list(_walk(self.path)) if self.is_folder() else []
        with _utf_8_names():
            below = FileSelector(self.path, allow_not_found=True, recursive=True)
            paths = [x.path for x in self.remote.get_file_info(below) if x.type.name != "Directory"]
        return [path.removeprefix(self.path).lstrip("/") for path in paths]

    def glob(self, pattern: str) -> dict[str, bool]:
        """The paths from a folder that match, and whether each is a folder."""
        if not self.remote:
            names = glob.iglob(pattern, root_dir=self.path, recursive=True)  # noqa: PTH207
            return {os.path.normpath(name): (self / name).is_folder() for name in names}
        from fsspec.implementations.arrow import ArrowFSWrapper

        whole = f"{glob.escape(self.path.rstrip('/'))}/{pattern}"
        with _utf_8_names():
            found = ArrowFSWrapper(self.remote).glob(whole, detail=True)
        return {os.path.relpath(x, self.path): y["type"] == "directory" for x, y in found.items()}

    def real(self) -> str:
        """The same for every way to one file."""
        return os.path.normpath(self.path) if self.remote else os.path.realpath(self.path)

    def check_name(self) -> None:
        with _utf_8_names():
            self.path.encode()

    def open(self) -> io.BufferedReader:
        if self.remote:
            return io.BufferedReader(self.remote.open_input_file(self.path), _BUFFER)
        return Path(self.path).open("rb")

    def create(self) -> BinaryIO:
        """With the folders above it, except on a store where those are only part of its name."""
        if not self.remote:
            (path := Path(self.path)).parent.mkdir(parents=True, exist_ok=True)
            return path.open("wb")
        if self.remote.type_name not in ("s3", "gcs"):
            self.remote.create_dir(self.up().path)
        return cast(BinaryIO, self.remote.open_output_stream(self.path, compression=None))

    def remove(self) -> None:
        if not self.remote:
            Path(self.path).unlink(missing_ok=True)
        elif self.exists():
            self.remote.delete_file(self.path)


def _walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in list(os.scandir(folder)):
        if os.path.isdir(entry):  # noqa: PTH112
            yield from (f"{entry.name}/{x}" for x in _walk(entry.path, above | {real}))
        else:
            yield entry.name


@contextmanager
def _utf_8_names() -> Iterator[None]:
    """pyarrow takes no others."""
    try:
        yield
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise InvalidRequestError(f"the name {error.object!a} is not UTF-8: rename it") from None
