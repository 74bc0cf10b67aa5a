"""A node whose callers take turns, so that one's long texts neither stall others nor outlive it."""

from collections import deque
from collections.abc import Generator

from logitree_nodes.runtime.node import Node, Reply, Request, Setup, Tensors

Rows = Generator[int, None, Tensors]
"""Yields each row that it has done, and returns the outputs."""

_TURN_BYTES = 1 << 18


class RowByRow(Node):
    quick = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._unfinished = deque[tuple[Tensors, Rows, Reply]]()

    def rows(self, inputs: Tensors) -> Rows:
        raise NotImplementedError

    def infer(self, request: Request) -> Tensors:
        self.submit(request, reply := Reply())
        while not reply.done():
            self.step()
        return reply.result()

    def submit(self, request: Request, reply: Reply) -> None:
        self._turn(request.inputs, self.rows(request.inputs), reply)

    def step(self) -> bool:
        if self._unfinished:
            self._turn(*self._unfinished.popleft())
        return bool(self._unfinished)

    def _turn(self, inputs: Tensors, rows: Rows, reply: Reply) -> None:
        texts, size = [array for array in inputs.values() if array.dtype == object], 0
        try:
            while size < _TURN_BYTES and reply.awaited():
                row = next(rows)
                size += sum(len(text) for array in texts for text in array[row])
        except StopIteration as end:
            reply.send(end.value)
        except BaseException as error:
            reply.fail(error)
        if reply.awaited():
            self._unfinished.append((inputs, rows, reply))
