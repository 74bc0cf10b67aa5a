"""A plain ONNX model as a node, for a repository's `onnxruntime` backend."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from logitree_nodes import InputError, Node, Request, Setup, Tensors
from logitree_nodes.runtime.node import Reply

_Call = tuple[Tensors, Reply]


class OnnxNode(Node):
    """Stacks the requests whose shapes agree into one run."""

    def __init__(self, path: Path, max_batch_size: int) -> None:
        super().__init__(Setup(path.parent))
        self._session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._max_batch_size = max_batch_size
        self._waiting: list[_Call] = []

    def submit(self, request: Request, reply: Reply) -> None:
        self._waiting.append((request.inputs, reply))

    def step(self) -> bool:
        if self._waiting:
            self._answer(self._next_batch())
        return bool(self._waiting)

    def _next_batch(self) -> list[_Call]:
        batch, *others = [self._waiting[0]], *self._waiting[1:]
        self._waiting = []
        for call in others:
            alike = self._max_batch_size and _row_shapes(call) == _row_shapes(batch[0])
            fits = alike and sum(map(_rows, [*batch, call])) <= self._max_batch_size
            (batch if fits else self._waiting).append(call)
        return batch

    def _answer(self, batch: list[_Call]) -> None:
        try:
            if len(batch) == 1:
                batch[0][1].send(self._run(batch[0][0]))
                return
            inputs = {
                name: np.concatenate([call[name] for call, _ in batch]) for name in batch[0][0]
            }
            outputs, start = self._run(inputs), 0
            for call in batch:
                stop = start + _rows(call)
                call[1].send({name: array[start:stop] for name, array in outputs.items()})
                start = stop
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].fail(InputError(error) if isinstance(error, InvalidArgument) else error)
            else:  # Find whose fault it is.
                for call in batch:
                    self._answer([call])

    def _run(self, inputs: Tensors) -> Tensors:
        # ONNX Runtime's strings are `str`, and ours are `bytes`.
        decode, encode = np.frompyfunc(bytes.decode, 1, 1), np.frompyfunc(str.encode, 1, 1)
        feed = {name: decode(x) if x.dtype == object else x for name, x in inputs.items()}
        outputs = zip(self._output_names, self._session.run(None, feed), strict=True)
        return {name: encode(x) if x.dtype == object else x for name, x in outputs}


def _rows(call: _Call) -> int:
    return len(next(iter(call[0].values())))


def _row_shapes(call: _Call) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in call[0].items()}
