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
        self._scratch = untouched_zeros([slots], np.int64)
        self.clock = 0

    def clear(self, slots: Ints) -> None:
        self.clock += 1
        self._cleared_at[slots] = self.clock
        self.filled[slots] = False
        self._tops[slots] = 0
        if self.states:
            self.states.clear(slots)

    def distinct(self, slots: Ints) -> tuple[Bools, Ints]:
        """Where each slot stands for the first time, and each one's number among those."""
        places = np.arange(len(slots))
        self._scratch[slots[::-1]] = places[::-1]  # The last write stays.
        is_first = (firsts := self._scratch[slots]) == places
        return is_first, is_first.cumsum()[firsts] - 1

    def answer(self, question: Question, slots: Ints, places: Ints) -> Bools | None:
        """Fills in the entries whose slots have all that they want, and tells which those are."""
        if question.candidates is not None or not np.count_nonzero(tops := self._tops[slots]):
            return None
        known: Bools = (tops >= question.top) & (self._targets[slots] == question.targets[places])
        known &= self._temperatures[slots] == question.options.temperature
        if bits := question.extras.bits:
            known &= self._extras[slots] & bits == bits
        if known.any():
            question.summaries.put(places[known], self.summaries.take(slots[known]), question.top)
        return known

    def keep(
        self, question: Question, slots: Ints, places: Ints, summary: Summary, asked_at: int
    ) -> None:
        """A slot that has been cleared since the clock read `asked_at` is left out."""
        if asked_at < self.clock and not (same := self._cleared_at[slots] <= asked_at).all():
            slots, places, summary = slots[same], places[same], summary[same]
        top = min(question.top, _KEPT_TOP)
        if (bits := question.extras.bits) and self.summaries.row_extras is None:
            self.summaries = replace(
                self.summaries, row_extras=np.empty((len(self.filled), len(EXTRAS)))
            )
        self.summaries.put(slots, summary, top)
        self._targets[slots], self._tops[slots] = question.targets[places], top
        self._temperatures[slots], self._extras[slots] = question.options.temperature, bits
