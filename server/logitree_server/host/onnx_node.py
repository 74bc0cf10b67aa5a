"""A plain ONNX model as a node, for a repository's `onnxruntime` backend."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from logitree_nodes import InputError, Node, Request, Setup, Tensors
from logitree_nodes.runtime.node import Reply, together


class _Caller(NamedTuple):
    inputs: Tensors
    reply: Reply
    rows: int
    row_shapes: dict[str, tuple[int, ...]]


class OnnxNode(Node):
    """Stacks the requests whose shapes agree into one run."""

    def __init__(self, path: Path, max_batch_size: int) -> None:
        super().__init__(Setup(path.parent))
        self._session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._max_batch_size = max_batch_size
        self._waiting: list[_Caller] = []

    def submit(self, request: Request, reply: Reply) -> None:
        inputs = request.inputs
        rows = len(next(iter(inputs.values()), ())) if self._max_batch_size else 0
        shapes = {name: array.shape[1:] for name, array in inputs.items()}
        self._waiting.append(_Caller(inputs, reply, rows, shapes))

    def step(self) -> bool:
        if self._waiting:
            together(self._answer, self._next_batch())
        return bool(self._waiting)

    def _next_batch(self) -> list[_Caller]:
        batch, *others = [self._waiting[0]], *self._waiting[1:]
        self._waiting = []
        for caller in others:
            alike = caller.rows and caller.row_shapes == batch[0].row_shapes
            fits = alike and sum(each.rows for each in [*batch, caller]) <= self._max_batch_size
            (batch if fits else self._waiting).append(caller)
        return batch

    def _answer(self, batch: list[_Caller]) -> None:
        if len(batch) == 1:
            batch[0].reply.send(self._run(batch[0].inputs))
            return
        names, start = batch[0].inputs, 0
        outputs = self._run({n: np.concatenate([each.inputs[n] for each in batch]) for n in names})
        for _, reply, rows, _ in batch:
            reply.send({name: array[start : start + rows] for name, array in outputs.items()})
            start += rows

    def _run(self, inputs: Tensors) -> Tensors:
        # ONNX Runtime's strings are `str`, and ours are `bytes`.
        decode, encode = np.frompyfunc(bytes.decode, 1, 1), np.frompyfunc(str.encode, 1, 1)
        feed = {name: decode(x) if x.dtype == object else x for name, x in inputs.items()}
        try:
            outputs = zip(self._output_names, self._session.run(None, feed), strict=True)
        except InvalidArgument as error:
            raise InputError(error) from None
        return {name: encode(x) if x.dtype == object else x for name, x in outputs}
