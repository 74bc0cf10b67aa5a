"""What an operator may set. The command line makes a flag of each limit."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Raw

from logitree.core.errors import TooLargeError
from logitree_nodes.runtime.arrays import Array

_PIECE = 1 << 20
_ESCAPES_WHOLE = re.compile(rb"(?s).{1,%d}+\\*+.?" % _PIECE)  # A piece that cuts none in two.


def _limit(default: int, about: str) -> Any:
    return field(default=default, metadata={"about": about})


@dataclass(frozen=True)
class Limits:
    max_body_mb: int = _limit(256, "MiB in a body or a gRPC message, also once decompressed")
    max_json_depth: int = _limit(128, "levels of nesting in JSON")
    max_requests: int = _limit(1 << 18, "requests, or completions, in one JSON body")
    max_tensor_elements: int = _limit(1 << 26, "elements in an input tensor")
    max_streams: int = _limit(1 << 14, "generations, and gRPC streams, that are open at once")
    max_idle_connections: int = _limit(4096, "idle HTTP connections; the oldest is then closed")
    idle_seconds: int = _limit(75, "seconds for which a connection or an upload may be silent")
    grace_seconds: int = _limit(30, "seconds that running calls get after SIGTERM")

    @property
    def body_bytes(self) -> int:
        return self.max_body_mb << 20

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise _over("the body is", f"{self.max_body_mb} MiB", "max-body-mb")

    def check_requests(self, count: int) -> None:
        if count > self.max_requests:
            raise _over(f"{count} requests are", self.max_requests, "max-requests")

    def check_tensor(self, name: str, shape: Sequence[int]) -> None:
        if math.prod(shape) > self.max_tensor_elements:
            limit = f"{self.max_tensor_elements} elements"
            raise _over(f"input {name[:100]!r} is", limit, "max-tensor-elements")

    def check_depth(self, json: bytes) -> None:
        for _, depths in _structure(json, b"", least=self.max_json_depth):
            if depths.max() > self.max_json_depth:
                raise _over("the JSON's nesting is", self.max_json_depth, "max-json-depth")

    def check_list(self, json: bytes | Raw) -> None:
        """Before it is parsed, since tiny items then take thirty times their size."""
        count = 1
        for marks, depths in _structure(json, b",", least=self.max_requests):
            if (count := count + np.sum((marks == ord(",")) & (depths == 1))) > self.max_requests:
                raise _over("the requests are", self.max_requests, "max-requests")


def _structure(json: bytes | Raw, extra: bytes, least: int) -> Iterator[tuple[Array, Array]]:
    """In pieces, the brackets and `extra` marks outside strings, and the depth after each.

    Nothing, unless there are more than `least`.
    """
    if len(json) <= least:
        return
    others = bytes(range(256)).translate(None, b'"[]{}' + extra)
    pieces = (
        x[0].replace(b"\\\\", b"").replace(b'\\"', b"") for x in _ESCAPES_WHOLE.finditer(json)
    )
    marks = b"".join([piece.translate(None, others) for piece in pieces])
    if len(marks) <= least:
        return
    depth = quotes = 0
    for start in range(0, len(marks), _PIECE):
        piece = np.frombuffer(marks[start : start + _PIECE], np.uint8)
        quoted = quotes + np.cumsum(piece == ord('"'))
        piece = np.where(quoted % 2, 0, piece)
        steps = np.isin(piece, list(b"[{")).astype(np.int8) - np.isin(piece, list(b"]}"))
        yield piece, (depths := depth + np.cumsum(steps))
        depth, quotes = depths[-1], quoted[-1]


def _over(subject: str, limit: object, flag: str) -> TooLargeError:
    return TooLargeError(f"{subject} over the limit of {limit} (--{flag})")


LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    http_port: int
    grpc_port: int
    limits: Limits = Limits()
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    tls: tuple[Path, Path] | None = None  # The certificate chain, and its key.
    logprobs_mode: LogprobsMode = "raw_logprobs"
