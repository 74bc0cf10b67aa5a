"""A thin way to write ONNX graphs with onnx-ir."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from logitree_nodes.arrays import Array
from logitree_nodes.builder.checkpoint import Weight

_OPSET = 23  # The first with Attention, RMSNormalization and RotaryEmbedding.
_IR_VERSION = 11

Operand = Value | Weight | Array | list[int] | None


class _LazyTensor(ir.LazyTensor):
    def tofile(self, file: BinaryIO) -> None:
        """numpy's own `tofile` loses the cause of a failure, such as a full disk."""
        file.write(self.numpy().data)


class Graph:
    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or count()  # Shared with loop bodies, whose names must not clash.
        self._graph = ir.Graph(
            [], [], nodes=[], opset_imports={"": _OPSET}, name=self._name("graph")
        )
        self._weights: dict[Weight, Value] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(np.dtype(w.dtype).itemsize * math.prod(w.shape) for w in self._weights)

    def input(self, name: str, dtype: DataType, *shape: int | str) -> Value:
        value = Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def input_of_any_rank(self, name: str, dtype: DataType) -> Value:
        value = self.input(name, dtype)
        value.shape = None
        return value

    def output(self, value: Value, name: str, dtype: DataType, *shape: int | str) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self._graph.outputs.append(value)

    def output_like(self, model: Value, value: Value, name: str) -> None:
        value.name, value.type, value.shape = name, model.type, model.shape
        self._graph.outputs.append(value)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def ops(self, kind: str, outputs: int, *operands: Operand, **attributes: Any) -> list[Value]:
        values = [Value(name=self._name(kind)) for _ in range(outputs)]
        inputs = [self._value(operand) for operand in operands]
        self._graph.append(ir.node(kind, inputs, attributes, outputs=values, name=self._name(kind)))
        return values

    def outer(self, weight: Weight) -> Value:
        """A weight that loop bodies can read without a copy of their own."""
        return cast(Value, self._value(weight))

    def cast(self, value: Value, dtype: DataType) -> Value:
        return self.op("Cast", value, to=int(dtype))

    def gather_floats(self, table: Value | Weight, rows: Value) -> Value:
        """Rows of an input or a weight, in float32 whatever they are stored in."""
        picked = self.op("Gather", table, rows)
        is_wide = table.dtype in ("float32", DataType.FLOAT)
        return picked if is_wide else self.cast(picked, DataType.FLOAT)

    def indices(self, value: Value, axis: int) -> Value:
        """0, 1 and so on, up to the size of an axis."""
        size = self.op("Squeeze", self.op("Shape", value, start=axis, end=axis + 1))
        return self.op("Range", np.array(0, np.int64), size, np.array(1, np.int64))

    def collect(
        self,
        times: Value,
        dtypes: Sequence[DataType],
        body: Callable[["Graph", Value], Sequence[Value]],
        onto: Sequence[Value] = (),
    ) -> list[Value]:
        """Run `body` for each index below `times`, and append each result to a sequence."""
        inner = Graph(self._numbers)
        index = inner.input(self._name("index"), DataType.INT64)
        go_on = inner.input(self._name("go_on"), DataType.BOOL)
        inner._graph.outputs.append(inner.op("Identity", go_on))
        for dtype, result in zip(dtypes, body(inner, index), strict=True):
            so_far = Value(name=self._name("so_far"), type=ir.SequenceType(ir.TensorType(dtype)))
            inner._graph.inputs.append(so_far)
            inner._graph.outputs.append(inner.op("SequenceInsert", so_far, result))
        start = onto or [self.op("SequenceEmpty", dtype=int(dtype)) for dtype in dtypes]
        return self.ops("Loop", len(dtypes), times, None, *start, body=inner._graph)

    def save(self, path: Path, written: Callable[[int], Any]) -> None:
        """Weights go to a file beside the graph, since a protobuf ends at 2 GB."""
        ir.save(
            self._model(),
            path,
            external_data=f"{path.name}.data",
            callback=lambda tensor, _: written(tensor.nbytes),
        )

    def to_bytes(self) -> bytes:
        return bytes(ir.to_proto(self._model()).SerializeToString())

    def _model(self) -> ir.Model:
        return ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="logitree")

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def _value(self, operand: Operand) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if not isinstance(operand, Weight):
            array = np.array(operand, np.int64) if isinstance(operand, list) else operand
            return self.op("Constant", value=ir.tensor(array))
        if operand not in self._weights:
            tensor = _LazyTensor(
                lambda: ir.tensor(np.ascontiguousarray(operand.load())),
                DataType.from_numpy(np.dtype(operand.dtype)),
                ir.Shape(operand.shape),
                name=self._name("weight"),
            )
            self._weights[operand] = Value(name=tensor.name, const_value=tensor)
            self._graph.register_initializer(self._weights[operand])
        return self._weights[operand]
