"""A thin way to write ONNX graphs with onnx-ir."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from logitree_nodes.graphs.checkpoint import Weight
from logitree_nodes.runtime.arrays import Array

_OPSET = 23  # The first with Attention, RMSNormalization and RotaryEmbedding.
_IR_VERSION = 11
_DOMAIN = "logitree"

Operand = Value | Weight | Array | list[int] | None


class _LazyTensor(ir.LazyTensor):
    def tofile(self, file: BinaryIO) -> None:
        """numpy's own `tofile` loses the cause of a failure, such as a full disk."""
        file.write(self.numpy().view(np.uint8).data)


class Graph:
    """A `plain` one has standard operators alone: `call` writes a body out where it is called."""

    def __init__(self, numbers: Iterator[int] | None = None, *, plain: bool = False) -> None:
        self.plain = plain
        self._numbers = numbers or count()  # Shared with inner graphs, whose names must not clash.
        self._graph = ir.Graph(
            [], [], nodes=[], opset_imports={"": _OPSET}, name=self._name("graph")
        )
        self._weights: dict[Weight, Value] = {}
        self._functions: dict[str, ir.Function] = {}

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

    def call(
        self, kind: str, body: Callable[..., list[Value]], *operands: Operand, **attributes: Any
    ) -> list[Value]:
        """One of our operators: a function of the model, for which a kernel may stand in.

        Its body is `body(graph, *operands, **attributes)`. Each variant is an overload.
        """
        inputs = [self._value(operand) for operand in operands]
        if self.plain:
            return body(self, *inputs, **attributes)
        variant = repr((kind, [value is None for value in inputs], attributes))
        if variant not in self._functions:
            self._functions[variant] = self._function(kind, body, inputs, attributes)
        function = self._functions[variant]
        values = [Value(name=self._name(kind)) for _ in function.outputs]
        node = ir.node(kind, inputs, attributes, domain=_DOMAIN, outputs=values)
        node.name, node.overload = self._name(kind), function.overload
        self._graph.append(node)
        self._graph.opset_imports[_DOMAIN] = 1
        return values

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

    def collect(self, times: Value, body: Callable[["Graph", Value], Value], onto: Value) -> Value:
        """Run `body` for each index below `times`, and append its floats to a sequence."""
        inner = Graph(self._numbers)
        index = inner.input(self._name("index"), DataType.INT64)
        go_on = inner.input(self._name("go_on"), DataType.BOOL)
        floats = ir.SequenceType(ir.TensorType(DataType.FLOAT))
        inner._graph.inputs.append(so_far := Value(name=self._name("so_far"), type=floats))
        inner._graph.outputs.append(inner.op("Identity", go_on))
        inner._graph.outputs.append(inner.op("SequenceInsert", so_far, body(inner, index)))
        return self.op("Loop", times, None, onto, body=inner._graph)

    def save(self, path: Path, written: Callable[[int], Any]) -> None:
        """Weights go to a file beside the graph, since a protobuf ends at 2 GB."""
        ir.save(
            self._model(),
            path,
            external_data=f"{path.name}.data",
            alignment=4096,  # They are read where they are mapped, a cache line at a time.
            align_threshold=0,
            callback=lambda tensor, _: written(tensor.nbytes),
        )

    def to_bytes(self) -> bytes:
        return bytes(ir.to_proto(self._model()).SerializeToString())

    def _model(self) -> ir.Model:
        return ir.Model(
            self._graph,
            ir_version=_IR_VERSION,
            producer_name="logitree",
            functions=list(self._functions.values()),
        )

    def _function(
        self,
        kind: str,
        body: Callable[..., list[Value]],
        inputs: list[Value | None],
        attributes: dict[str, Any],
    ) -> ir.Function:
        inner = Graph(self._numbers)
        inner._graph.inputs.extend(formals := [Value(name=self._name("input")) for _ in inputs])
        given = [None if x is None else formal for x, formal in zip(inputs, formals, strict=True)]
        inner._graph.outputs.extend(body(inner, *given, **attributes))
        declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
        overload = str(len(self._functions))
        return ir.Function(_DOMAIN, kind, overload, graph=inner._graph, attributes=declared)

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
