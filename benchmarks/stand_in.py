"""A logits node whose model takes no time, and which is otherwise set up as on a GPU."""

import numpy as np

from logitree_nodes import Setup
from logitree_nodes.engine.backend import ModelInput, Reading, Results
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.logits import Logits
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.scoring.summary import Summary

VOCABULARY, CONTEXT = 151_936, 40_960  # Qwen3's.
CACHE_TOKENS, _PASS_TOKENS = 1 << 18, 8192
_MOST_TOP = 16


class Instant:
    """Its summaries are drawn once, and copied for each reading as they would be from a device."""

    slot_bytes, state_bytes, head_rows, overlaps = 1, 0, 2048, True

    def __init__(self) -> None:
        random, shape = np.random.default_rng(0), (self.head_rows, _MOST_TOP)
        best = 20 - random.random(shape, np.float32).cumsum(axis=1)
        sums, ids = random.uniform(1, 9, self.head_rows), random.integers(VOCABULARY, size=shape)
        self._drawn = Summary(best[:, 0], sums, best[:, -1], ids, best)

    def allocate(self, slots: int, states: int) -> None:
        pass

    def start(self, model_input: ModelInput) -> Results:
        return map(self._read, model_input.readings)

    def _read(self, reading: Reading) -> tuple[Floats, Summary]:
        rows, top = reading.entries.rows, int(reading.entries.tops.max(initial=1))
        summary = Summary.reserved(len(rows), top)
        summary.put(slice(None), self._drawn[: len(rows)], top)
        return np.zeros((len(reading.whole), VOCABULARY), np.float32), summary


class InstantLogits(Logits):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._scheduler = Scheduler(
            Instant(), context=CONTEXT, cache_slots=CACHE_TOKENS, pass_tokens=_PASS_TOKENS
        )
