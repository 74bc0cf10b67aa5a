"""Loads the compiled kernels, and chooses the instruction set that they run in."""

import ctypes
import itertools
import os
from functools import cache
from pathlib import Path

import numpy as np

from logitree_nodes.kernels.compiler import library_name
from logitree_nodes.runtime.arrays import Doubles, Floats
from logitree_nodes.runtime.node import ModelError

STANDARD = "onnx"
"""In `LOGITREE_ISA`, asks for the operators' standard bodies and no kernels."""


class NoKernels(Exception):
    """Its text completes "since ..."."""


class Library:
    def __init__(self, path: Path) -> None:
        self.path, self._c = path, ctypes.CDLL(str(path))
        self._c.logitree_instruction_set.restype = ctypes.c_char_p
        self._c.logitree_exp_sum.restype = self._c.logitree_multiply_add.restype = ctypes.c_double
        names = itertools.takewhile(bool, map(self._c.logitree_instruction_set, itertools.count()))
        self.sets: list[str] = [name.decode() for name in names]  # That run here, fastest first.

    def exp_sum(self, logits: Floats, temperature: float) -> float:
        """As the head computes it, which is the same in every set."""
        return self._exp_sum(logits, temperature, None, None)

    def all_sums(
        self, logits: Floats, temperature: float, marks: Floats | None
    ) -> tuple[float, float, float]:
        """That sum, and the two of a `Spread`."""
        spread = (ctypes.c_double * 2)()
        held = (
            None if marks is None else np.ascontiguousarray(marks.reshape(len(logits)), np.float32)
        )
        total = self._exp_sum(logits, temperature, None if held is None else held.ctypes, spread)
        return total, spread[0], spread[1]

    def _exp_sum(self, logits: Floats, temperature: float, *pointers: object) -> float:
        row = np.ascontiguousarray(logits, np.float32)
        arguments = row.ctypes, ctypes.c_int64(len(row)), ctypes.c_double(temperature)
        return float(self._c.logitree_exp_sum(0, *arguments, *pointers))

    def log(self, values: Doubles) -> Doubles:
        logs = np.array(values, np.float64, order="C")
        self._c.logitree_log(logs.ctypes, ctypes.c_int64(logs.size))
        return logs

    def multiply_add(self, isa: str, times: int) -> float:
        """Does nothing else for a while, and tells how many it did."""
        return float(self._c.logitree_multiply_add(self.sets.index(isa), ctypes.c_int64(times)))


@cache
def library() -> Library:
    path = _path()
    if not path.exists():
        raise NoKernels(f"{path} has not been compiled: install logitree again")
    try:
        return Library(path)
    except OSError as error:
        raise NoKernels(f"the kernels cannot be loaded ({error})") from None


def choose_isa(obstacle: str | None = None) -> str:
    """The fastest set, unless `LOGITREE_ISA` names one. That one is had, or it is an error.

    `obstacle` is why the model at hand can use no kernels.
    """
    wanted = _wanted_isa()
    try:
        if obstacle:
            raise NoKernels(obstacle)
        sets = library().sets
    except NoKernels as error:
        if wanted:
            raise ModelError(f"cannot follow LOGITREE_ISA, since {error}") from None
        raise
    if not wanted:
        if sets[0] == "plain":
            raise NoKernels("this processor has neither AVX2 nor NEON, and plain C is slower")
        return sets[0]
    if wanted not in sets:
        choices = f"{', '.join(sets)} or {STANDARD}"
        raise ModelError(f"on this processor LOGITREE_ISA must be {choices}, not {wanted!r}")
    return wanted


def launcher() -> Library:
    """For the CUDA kernels, which the same library launches."""
    _wanted_isa()
    return library()


def _wanted_isa() -> str:
    if (wanted := os.environ.get("LOGITREE_ISA", "").strip().lower()) == STANDARD:
        raise NoKernels(f"LOGITREE_ISA is {STANDARD}")
    return wanted


@cache
def _path() -> Path:
    return Path(__file__).with_name(library_name())
