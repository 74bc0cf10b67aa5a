"""Callers take turns, so that one's large call neither stalls the others nor outlives it."""

import time
from collections import deque
from collections.abc import Generator
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.node import Node, Reply, Request, Setup, Tensors

T = TypeVar("T")

Steps = Generator[None, None, T]
"""Work that yields wherever it may be set aside, at least every few milliseconds."""

TURN_SECONDS = 0.01
STEP_CELLS = 1 << 18
"""How many elements of an array to go through between two yields."""


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def full(shape: tuple[int, ...], filler: object, dtype: DTypeLike) -> Steps[Array]:
    """As `np.full`, which takes most of a second to touch the pages of the largest tensor."""
    if (array := np.empty(shape, dtype)).size <= STEP_CELLS:
        array.fill(filler)
        return array
    cells = array.reshape(-1)
    for start in range(0, len(cells), STEP_CELLS):
        if start:
            yield
        cells[start : start + STEP_CELLS] = filler
    return array


class Turns:
    """Unfinished work, each piece for one reply, which receives what it raises."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[Steps[None], Reply]]()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def start(self, steps: Steps[None], reply: Reply) -> None:
        """The first turn is at once, and is all that a small call needs."""
        end = time.monotonic() + TURN_SECONDS
        try:
            for _ in steps:
                if time.monotonic() >= end:
                    self._waiting.append((steps, reply))
                    return
        except BaseException as error:
            reply.fail(error)

    def step(self) -> bool:
        """One more turn. Tells whether work is left."""
        if self._waiting:
            steps, reply = self._waiting.popleft()
            if reply.awaited():
                self.start(steps, reply)
        return self.busy


class TakingTurns(Node):
    """A node that writes `work` in place of `infer`."""

    quick = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._turns = Turns()

    def work(self, request: Request) -> Steps[Tensors]:
        raise NotImplementedError

    def infer(self, request: Request) -> Tensors:
        return finish(self.work(request))

    def submit(self, request: Request, reply: Reply) -> None:
        if type(self).infer is TakingTurns.infer:
            self._turns.start(self._answer(request, reply), reply)
        else:  # A user's subclass has its own.
            super().submit(request, reply)

    def step(self) -> bool:
        return self._turns.step()

    def _answer(self, request: Request, reply: Reply) -> Steps[None]:
        reply.send((yield from self.work(request)))
