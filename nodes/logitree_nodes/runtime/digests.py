"""The size and digest of each built file, which are kept beside them and checked as they load."""

import hashlib
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path

import msgspec
import numpy as np

from logitree_nodes.runtime.disk import reading, stamp
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

DIGESTS_FILE = "digests.json"

# These three are part of the format.
_ROW_WORDS = 512
_BLOCK_BYTES = 1 << 20  # Stays in the processor's cache between its two sums.
_PIECE_BYTES = 32 << 20  # What one thread takes at a time.
_THREADS = 8


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    size: int
    digest: str
    editable: bool = False


class DamageError(ModelError):
    def __init__(self, path: Path, fault: str) -> None:
        self.cause = f"{path} {fault}"
        super().__init__(
            f"{self.cause}: copy the repository again, or make a new one with `logitree build`"
        )


def record(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    entries = {
        str(path.relative_to(folder)): Entry(path.stat().st_size, _digest(path, stamp(path)))
        for path in paths
    }
    write(folder, entries)


def write(folder: Path, entries: Mapping[str, Entry]) -> None:
    (folder / DIGESTS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(entries)) + b"\n")


def read(folder: Path) -> dict[str, Entry]:
    """Empty for an older format, and for files that a user has put together."""
    with reading(path := folder / DIGESTS_FILE):
        stored = path.read_bytes() if path.exists() else b"{}"
    try:
        return msgspec.json.decode(stored, type=dict[str, Entry])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamageError(path, "is damaged") from None


def check(folder: Path, *patterns: str) -> None:
    """Those of the recorded files that match."""
    for name, entry in read(folder).items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            with reading(path := folder / name):
                fault = _fault(path, entry)
            if fault and not entry.editable:
                raise DamageError(path, fault)
            if fault:
                _log.warning("Using %s, which has been edited since it was built", path)


def _fault(path: Path, entry: Entry) -> str | None:
    if not path.is_file():
        return "is missing"
    if (size := path.stat().st_size) != entry.size:
        return f"is damaged or edited (it has {size} bytes, and was built with {entry.size})"
    if _digest(path, stamp(path)) != entry.digest:
        return "is damaged or edited (its digest is not the one that it was built with)"
    return None


@lru_cache(maxsize=4096)
def _digest(path: Path, _stamp: object) -> str:
    """Remembered, since the cache and then each node of a process ask about the same files."""
    starts = range(0, path.stat().st_size, _PIECE_BYTES)
    with ThreadPoolExecutor(_THREADS) as pool:
        return hashlib.sha256(b"".join(pool.map(partial(_piece, path), starts))).hexdigest()


def _piece(path: Path, start: int) -> bytes:
    """SHA-256 of the sums of each block's rows and columns of 64-bit words, and of the last bytes.

    SHA-256 of every byte takes nine times as long as reading it, and CRC-32 four. The sums change
    with any three words of a block, and with data that has moved. They stop accidents, not forgers.
    """
    digest, block = hashlib.sha256(), bytearray(_BLOCK_BYTES)
    words = np.frombuffer(block, "<u8").reshape(-1, _ROW_WORDS)
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _BLOCK_BYTES):
            if (count := file.readinto(block)) < _BLOCK_BYTES:
                digest.update(block[:count])
                break
            digest.update(words.sum(axis=0).tobytes() + words.sum(axis=1).tobytes())
    return digest.digest()
