"""A file or a folder: on this machine, or on any file system that pyarrow has a URI for."""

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
            return cls(str(Path(text)), str(Path(text).absolute()))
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
        with utf_8_names():
            return self.system.get_file_info(self.path)

    def files(self) -> list[str]:
        """The paths from a folder to all the files below it."""
        from pyarrow.fs import FileSelector

        with utf_8_names():
            below = FileSelector(self.path, allow_not_found=True, recursive=True)
            found = self.system.get_file_info(below)
            paths = [x.path for x in found if x.type.name != "Directory"]
        return [path.removeprefix(self.path).lstrip("/") for path in paths]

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


@contextmanager
def utf_8_names() -> Iterator[None]:
    """pyarrow takes no others."""
    try:
        yield
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise InvalidRequestError(f"the name {error.object!a} is not UTF-8: rename it") from None
