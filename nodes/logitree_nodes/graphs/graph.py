"""A thin way to write ONNX graphs with onnx-ir."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.runtime.arrays import Array

_OPSET = 23  # The first with Attention, RMSNormalization and RotaryEmbedding.
_IR_VERSION = 11
_DOMAIN = "logitree"
_SEQUENCE = ir.SequenceType(ir.TensorType(DataType.FLOAT))

Operand = Value | Weight | Array | list[int] | None
Body = Callable[..., list[Value]]
"""Takes a graph, the operands of an operator and its attributes."""


def data_type(name: str) -> DataType:
    return DataType.from_numpy(np.dtype(name))


class _LazyTensor(ir.LazyTensor):
    def __init__(self, weight: Weight, name: str) -> None:
        dtype, shape, self._slabs = data_type(weight.dtype), ir.Shape(weight.shape), weight.slabs
        super().__init__(lambda: ir.tensor(weight.load()), dtype, shape, name=name)

    def tofile(self, file: BinaryIO) -> None:
        """numpy's own `tofile` loses the cause of a failure, such as a full disk."""
        for slab in self._slabs():
            file.write(np.ascontiguousarray(slab).view(np.uint8).data)


class Graph:
    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or count()  # Shared with inner graphs, whose names must not clash.
        self._graph = ir.Graph(
            [], [], nodes=[], opset_imports={"": _OPSET}, name=self._name("graph")
        )
        self._weights: dict[Weight, Value] = {}
        self._functions: dict[str, ir.Function] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(np.dtype(w.dtype).itemsize * math.prod(w.shape) for w in self._weights)

    @property
    def inputs(self) -> list[Value]:
        return list(self._graph.inputs)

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

    def output_of_any_rank(self, value: Value, name: str, dtype: DataType) -> None:
        self.output(value, name, dtype)
        value.shape = None

    def update(self, pool: Value, updated: Value) -> Value:
        """Makes it the output that a caller binds to the same tensor as that input."""
        updated.name, updated.type, updated.shape = f"{pool.name}.out", pool.type, pool.shape
        self._graph.outputs.append(updated)
        return updated

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def ops(self, kind: str, outputs: int, *operands: Operand, **attributes: Any) -> list[Value]:
        """`kind` may start with a domain."""
        domain, _, kind = kind.rpartition(".")
        values = [Value(name=self._name(kind)) for _ in range(outputs)]
        inputs, name = [self.value(operand) for operand in operands], self._name(kind)
        self._graph.append(
            ir.node(kind, inputs, attributes, domain=domain, outputs=values, name=name)
        )
        self._graph.opset_imports.setdefault(domain, 1)
        return values

    def call(self, kind: str, body: Body, *operands: Operand, **attributes: Any) -> list[Value]:
        """One of our operators: a function of the model, for which a kernel may stand in.

        Each variant is an overload.
        """
        inputs = [self.value(operand) for operand in operands]
        given = [value is not None for value in inputs]
        if (variant := repr((kind, given, attributes))) not in self._functions:
            key = _DOMAIN, kind, str(len(self._functions))
            self._functions[variant] = function(key, body, given, attributes, self._numbers)
        called = self._functions[variant]
        values = self.ops(f"{_DOMAIN}.{kind}", len(called.outputs), *inputs, **attributes)
        self._graph[-1].overload = called.overload
        return values

    def cast(self, value: Value, dtype: DataType) -> Value:
        return self.op("Cast", value, to=int(dtype))

    def gather_floats(self, table: Value | Weight, rows: Value) -> Value:
        """Rows of an input or a weight, in float32 whatever they are stored in."""
        picked = self.op("Gather", table, rows)
        is_wide = table.dtype in ("float32", DataType.FLOAT)
        return picked if is_wide else self.cast(picked, DataType.FLOAT)

    def size(self, value: Value, axis: int = 0) -> Value:
        return self.op("Squeeze", self.op("Shape", value, start=axis, end=axis + 1))

    def times(self, value: Value, factor: float) -> Value:
        return value if factor == 1 else self.op("Mul", value, np.array(factor, np.float32))

    def indices(self, value: Value, axis: int) -> Value:
        """0, 1 and so on, up to the size of an axis."""
        return self.op(
            "Range", np.array(0, np.int64), self.size(value, axis), np.array(1, np.int64)
        )

    def sequence(self, *floats: Value) -> Value:
        if floats:
            result = self.op("SequenceConstruct", *floats)
        else:
            result = self.op("SequenceEmpty", dtype=int(DataType.FLOAT))
        result.type = _SEQUENCE
        return result

    def loop(self, times: Value, body: Body, *carried: Value) -> list[Value]:
        """`body` gets each index below `times` and the carried floats or sequences, and gives the
        next of those. The results are the last of them, and a stack of each further one."""
        inner = Graph(self._numbers)
        index = inner.input(self._name("index"), DataType.INT64)
        go_on = inner.input(self._name("go_on"), DataType.BOOL)
        kinds = [value.type or ir.TensorType(DataType.FLOAT) for value in carried]
        inner._graph.inputs.extend(own := [Value(name=self._name("so_far"), type=x) for x in kinds])
        inner._graph.outputs.append(inner.op("Identity", go_on))
        inner._graph.outputs.extend(steps := body(inner, index, *own))
        results = self.ops("Loop", len(steps), times, np.array(True), *carried, body=inner._graph)
        self._graph.opset_imports.update(inner._graph.opset_imports)
        for result, kind in zip(results, kinds, strict=False):
            result.type = kind
        return results

    def collect(self, times: Value, body: Callable[["Graph", Value], Value], onto: Value) -> Value:
        """Run `body` for each index below `times`, and append its floats to a sequence."""

        def append(inner: Graph, index: Value, so_far: Value) -> list[Value]:
            return [inner.op("SequenceInsert", so_far, body(inner, index))]

        return self.loop(times, append, onto)[0]

    def save(self, path: Path, written: Callable[[int], Any], threads: int = 1) -> None:
        """Weights go to a file beside the graph, since a protobuf ends at 2 GB."""
        ir.save(
            self.model(),
            path,
            external_data=f"{path.name}.data",
            alignment=4096,  # They are read where they are mapped, a cache line at a time.
            align_threshold=0,
            max_workers=threads,
            callback=lambda tensor, _: written(tensor.nbytes),
        )

    def to_bytes(self) -> bytes:
        return bytes(ir.to_proto(self.model()).SerializeToString())

    def model(self) -> ir.Model:
        return ir.Model(
            self._graph,
            ir_version=_IR_VERSION,
            producer_name="logitree",
            functions=list(self._functions.values()),
        )

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def value(self, operand: Operand) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if not isinstance(operand, Weight):
            array = np.array(operand, np.int64) if isinstance(operand, list) else operand
            return self.op("Constant", value=ir.tensor(array))
        if operand not in self._weights:
            tensor = _LazyTensor(operand, self._name("weight"))
            self._weights[operand] = Value(name=tensor.name, const_value=tensor)
            self._graph.register_initializer(self._weights[operand])
        return self._weights[operand]


def function(
    key: ir.OperatorIdentifier,
    body: Body,
    given: list[bool],
    attributes: dict[str, Any],
    numbers: Iterator[int] | None = None,
) -> ir.Function:
    """The body gets None for each operand that is not `given`."""
    inner = Graph(numbers)
    inner._graph.inputs.extend(formals := [Value(name=inner._name("input")) for _ in given])
    operands = [formal if wanted else None for formal, wanted in zip(formals, given, strict=True)]
    inner._graph.outputs.extend(body(inner, *operands, **attributes))
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
    return ir.Function(*key, graph=inner._graph, attributes=declared)
