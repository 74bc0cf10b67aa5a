"""The KV cache as the engine sees it: which slots are computed, and each one's latest summary.

A slot is one token's place in the back end's pool, which has the keys and values themselves.
`radix_tree.py` says which token has which slot.
"""

from dataclasses import replace

import numpy as np

from logitree_nodes.engine.sequence import Question
from logitree_nodes.engine.states import States
from logitree_nodes.runtime.arrays import Bools, Ints
from logitree_nodes.runtime.pages import untouched_zeros
from logitree_nodes.scoring.summary import EXTRAS, Summary

_KEPT_TOP = 8


class KvCache:
    def __init__(self, slots: int, states: States | None = None) -> None:
        self.states = states
        self.filled = untouched_zeros([slots], bool)  # Along a path, filled slots come first.
        self.summaries = Summary.reserved(slots, _KEPT_TOP)
        self._targets = untouched_zeros([slots], np.int64)
        self._temperatures = untouched_zeros([slots], np.float64)
        self._tops = untouched_zeros([slots], np.int64)  # 0 where no summary is kept.
        self._extras = untouched_zeros([slots], np.uint8)  # As `Extras.bits`.
        self._cleared_at = untouched_zeros([slots], np.int64)
        self.clock = 0

    def clear(self, slots: Ints) -> None:
        self.clock += 1
        self._cleared_at[slots] = self.clock
        self.filled[slots] = False
        self._tops[slots] = 0
        if self.states:
            self.states.clear(slots)

    def has_summary(self, slots: Ints) -> bool:
        """Of any of these. It is far quicker than `answers`."""
        return bool(np.count_nonzero(self._tops[slots]))

    def answers(self, slots: Ints, targets: Ints, question: Question) -> Bools:
        """Which slots have a summary with all that the question wants of them."""
        answered: Bools = (
            (self._tops[slots] >= question.top)
            & (self._targets[slots] == targets)
            & (self._temperatures[slots] == question.options.temperature)
        )
        if bits := question.extras.bits:
            answered &= self._extras[slots] & bits == bits
        return answered

    def keep(
        self, slots: Ints, targets: Ints, question: Question, summary: Summary, asked_at: int
    ) -> None:
        """A slot that has been cleared since the clock read `asked_at` is left out."""
        if not (same := self._cleared_at[slots] <= asked_at).all():
            slots, targets, summary = slots[same], targets[same], summary[same]
        top = min(question.top, _KEPT_TOP)
        if (bits := question.extras.bits) and self.summaries.row_extras is None:
            self.summaries = replace(
                self.summaries, row_extras=np.empty((len(self.filled), len(EXTRAS)))
            )
        self.summaries.put(slots, summary, top)
        self._targets[slots], self._temperatures[slots] = targets, question.options.temperature
        self._tops[slots], self._extras[slots] = top, bits
