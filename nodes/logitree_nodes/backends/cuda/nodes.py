"""A program as one node of a graph. `kernels/c/launch.c` reads what is written here."""

from collections.abc import Callable
from functools import cache
from itertools import count
from typing import cast

import onnx_ir as ir
from onnx_ir import Value

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import Gpu, Kernel
from logitree_nodes.backends.cuda.program import Argument, Count, Grid, Program, Tensor, fixed
from logitree_nodes.graphs.graph import data_type

DOMAIN = "logitree.cuda"
_CONSTANT, _ADDRESS, _ROWS = range(3)
_MOST = 32  # Tensors of a node, and arguments of a kernel.
_numbers = count()


class Node(Program):
    def __init__(self, gpu: Gpu, graph_input: Callable[[str], Value]) -> None:
        super().__init__(gpu)
        self._graph_input = graph_input
        self._updated: list[Value] = []
        self._outputs: dict[Value, tuple[Count, int]] = {}
        self._launches: list[tuple[Kernel, Grid, list[Argument]]] = []

    def new(self, rows: Count, width: int, dtype: str = "float32") -> Tensor:
        value = Value(name=f"launched_{next(_numbers)}", type=ir.TensorType(data_type(dtype)))
        self._outputs[value] = rows, width
        return Tensor(value, dtype)

    def updated(self, value: Value, width: int) -> Tensor:
        """A float32 tensor that starts as that one, in its memory."""
        tensor = self.new(Count(of=value), width)
        self._updated, (last, shape) = [value], self._outputs.popitem()
        self._outputs = {last: shape} | self._outputs
        return tensor

    def pool(self, value: Value) -> Tensor:
        """The output to which the back end binds the same memory as to this input."""
        assert value.dtype and value.shape
        return self.new(Count(of=value), cast(int, value.shape[1]), value.dtype.numpy().name)

    def layout(self, name: str) -> tuple[Tensor, Count]:
        """An input of the graph that only kernels take. `metadata.py` knows it by its name."""
        return Tensor(value := self._graph_input(name), "int32"), Count(of=value)

    def _add(self, kernel: Kernel, grid: Grid, arguments: list[Argument]) -> None:
        self._launches.append((kernel, grid, arguments))

    @property
    def buffers(self) -> list[Buffer]:
        """These must live as long as the node."""
        tensors = (
            x for *_, arguments in self._launches for x in arguments if isinstance(x, Tensor)
        )
        return [tensor.at for tensor in tensors if isinstance(tensor.at, Buffer)]

    def finished(self) -> ir.Node:
        terms: list[Argument] = [rows for rows, _ in self._outputs.values()]
        for _, grid, arguments in self._launches:
            terms += grid.items, *arguments
        read = [x for x in map(_value, terms) if x is not None and x not in self._outputs]
        inputs = list(dict.fromkeys(self._updated + read))
        tensors = [*inputs, *self._outputs]
        assert max(len(tensors), *(len(arguments) for *_, arguments in self._launches)) <= _MOST

        def term(x: Argument) -> tuple[int, ...]:
            if (value := _value(x)) is None:
                return _CONSTANT, 0, 0, fixed(x)
            if isinstance(x, Count):
                return _ROWS, tensors.index(value), x.times, x.plus
            return _ADDRESS, tensors.index(value), 1, 0

        words = [*_functions(), len(self._updated), len(inputs), len(self._outputs)]
        words.append(len(self._launches))
        for rows, width in self._outputs.values():
            words += *term(rows), width
        for kernel, grid, arguments in self._launches:
            words += kernel.function, kernel.threads, kernel.shared_bytes, *term(grid.items)
            words += grid.fewest, grid.most, grid.per, grid.times, grid.programs, len(arguments)
            words += [word for argument in arguments for word in term(argument)]
        kind, outputs = "Update" if self._updated else "Launch", list(self._outputs)
        return ir.node(kind, inputs, {"program": words}, domain=DOMAIN, outputs=outputs)


def _value(argument: Argument) -> Value | None:
    if isinstance(argument, Tensor):
        return argument.at if isinstance(argument.at, Value) else None
    return argument.of if isinstance(argument, Count) else None


@cache
def _functions() -> tuple[int, int]:
    return driver.address_of("cuLaunchKernel"), driver.address_of("cuMemcpyDtoDAsync_v2")
