"""Keeps what a dry run has encoded, since the same call usually follows for real."""

import time
from hashlib import sha256

import msgspec

from logitree_nodes.runtime.node import Tensors
from logitree_nodes.runtime.turns import Steps

_SECONDS = 60.0
_MOST_BYTES = 64 << 20
_ENTRY_BYTES = 4096  # For the objects around its arrays.


class DryRuns:
    """A call is known by all its other inputs, so callers with different salts share nothing."""

    def __init__(self) -> None:
        # The outputs, their size and when they were kept, oldest first.
        self._kept: dict[bytes, tuple[Tensors, int, float]] = {}
        self._bytes = 0

    def recall(self, inputs: Tensors, encode: Steps[Tensors]) -> Steps[Tensors]:
        """The outputs of `encode`, which runs only if they were not kept."""
        self._trim()
        may_keep = "cache" not in inputs or inputs["cache"].all()
        keep = may_keep and "dry_run" in inputs and inputs["dry_run"].all()
        if not (keep or self._kept):
            return (yield from encode)
        others = {name: array.tolist() for name, array in inputs.items() if name != "dry_run"}
        size = len(call := msgspec.msgpack.encode(others, enc_hook=bytes, order="sorted"))
        outputs = self._take(key := sha256(call).digest()) or (yield from encode)
        if keep and key not in self._kept:  # Its twin may have ended between two of its turns.
            size += _ENTRY_BYTES + sum(array.nbytes for array in outputs.values())
            copies = {name: array.copy() for name, array in outputs.items()}
            self._kept[key] = copies, size, time.monotonic()
            self._bytes += size
            self._trim()
        return outputs

    def _take(self, key: bytes) -> Tensors:
        outputs, size, _ = self._kept.pop(key, ({}, 0, 0))
        self._bytes -= size
        return outputs

    def _trim(self) -> None:
        while oldest := next(iter(self._kept), None):
            if self._bytes <= _MOST_BYTES and time.monotonic() - self._kept[oldest][2] < _SECONDS:
                break
            self._take(oldest)
