"""gzip and zstd. A name says how to write a file, and its first bytes how to read one."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

from logitree.core.errors import InvalidRequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# pzstd starts with a frame that is to be skipped.
_BY_START = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"P*M\x18": "zstd"}


class Suffixes(NamedTuple):
    format: str  # Such as ".jsonl", in lower case.
    codec: str | None


def suffixes(name: str | PurePath) -> Suffixes:
    path = PurePath(str(name).lower())
    codec = _BY_SUFFIX.get(path.suffix)
    return Suffixes(PurePath(path.stem).suffix if codec else path.suffix, codec)


@contextmanager
def unpacked(file: io.BufferedReader) -> Iterator[io.BufferedReader]:
    start = file.peek(4)
    if not (codec := next((x for mark, x in _BY_START.items() if start.startswith(mark)), None)):
        yield file
        return
    window: dict[int, int] = {
        zstd.DecompressionParameter.window_log_max: 31
    }  # As `zstd --long=31` needs.
    content: Any = gzip.open(file) if codec == "gzip" else zstd.open(file, options=window)  # noqa: SIM115
    try:
        yield io.BufferedReader(content, 1 << 16)
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InvalidRequestError(
            f"cannot unpack the file as {codec}: it is cut short or damaged. "
            f"Copy it again ({error})"
        ) from None
