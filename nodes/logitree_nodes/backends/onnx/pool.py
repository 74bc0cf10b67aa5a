"""The tensors that a trunk keeps from pass to pass, as its inputs describe them."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.session import Session, cause
from logitree_nodes.runtime.node import ModelError

T = TypeVar("T")
SLOTS, STATES = POOLS = "pool.", "states."  # How their names start, by what a row is.
MOST_NUMBERS = (1 << 31) - 1  # Some of ONNX Runtime's CUDA kernels count in 32 bits.


class Pool:
    def __init__(self, trunk: Session, device: Device) -> None:
        self._device = device
        self._rows = {
            name: (cast(int, port.shape[1]), port.dtype)
            for name, port in trunk.inputs.items()
            if name.startswith(POOLS)
        }
        self.slot_bytes, self.state_bytes = map(self._row_bytes, POOLS)
        # With more, a tensor would be too large for a GPU.
        self.most_slots = MOST_NUMBERS // self._widest(SLOTS)
        # Of a token's keys and values in one layer, as attention's standard body reads them.
        self.gathered_bytes = 2 * 4 * self._widest(f"{SLOTS}keys")

    def allocate(
        self, zeros: Callable[[Sequence[int], str], T], slots: int, states: int
    ) -> dict[str, T]:
        try:
            if slots > self.most_slots and self._device.kind != "cpu":
                raise ModelError(f"a tensor on a GPU has at most {MOST_NUMBERS:,} numbers")
            return {
                name: zeros((slots if name.startswith(SLOTS) else states, width), dtype)
                for name, (width, dtype) in self._rows.items()
            }
        except Exception as error:  # ONNX Runtime's errors have no common base.
            size = slots * self.slot_bytes + states * self.state_bytes
            raise ModelError(
                f"{self._device} has no room for the {size / 1e9:.1f} GB that the cache and one "
                f"full context take ({cause(error)}): lower --cache-mb or --context"
            ) from None

    def _row_bytes(self, start: str) -> int:
        rows = (row for name, row in self._rows.items() if name.startswith(start))
        return sum(width * np.dtype(dtype).itemsize for width, dtype in rows)

    def _widest(self, start: str) -> int:
        return max(width for name, (width, _) in self._rows.items() if name.startswith(start))
