"""Some launches of kernels, which either run at once or become a node of a graph."""

import struct
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx_ir import Value

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.compiler import ALIGNED, Variant
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import Gpu, Kernel

_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "int64": "i64"}
ALIGNMENT = 256


class Tensor(NamedTuple):
    at: Value | Buffer | int  # A value of the graph, or memory.
    dtype: str = "float32"

    @property
    def address(self) -> int:
        assert not isinstance(self.at, Value)
        return self.at if isinstance(self.at, int) else self.at.address


class Count(NamedTuple):
    """A number that varies with the pass: the rows of a value, if any, times this and plus that."""

    plus: int = 0
    of: Value | None = None
    times: int = 1

    def scaled(self, times: int, plus: int = 0) -> "Count":
        return Count(self.plus * times + plus, self.of, self.times * times)


class Grid(NamedTuple):
    """ceil(items / per) * times programs, up to `programs`, if fewest <= items <= most."""

    items: Count
    per: int = 1
    times: int = 1
    warps: int = 4
    stages: int = 1
    programs: int = (1 << 31) - 1
    fewest: int = 1
    most: int = 1 << 62


Argument: TypeAlias = Tensor | Count | int


class Program(ABC):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    @abstractmethod
    def new(self, rows: Count, width: int, dtype: str = "float32") -> Tensor: ...

    @abstractmethod
    def _add(self, kernel: Kernel, grid: Grid, arguments: list[Argument]) -> None: ...

    def launch(self, kernel: Any, grid: Grid, /, **given: Any) -> None:
        """A parameter that is left out is None."""
        types, constants, arguments = [], [], list[Argument]()
        for name in kernel.arg_names:
            if (value := given.pop(name, None)) is None or name.isupper():
                constants.append((name, value))
            else:
                types.append((name, _type(value)))
                arguments.append(_bits(value) if isinstance(value, float) else value)
        assert not given, given
        variant = Variant(kernel, tuple(types), tuple(constants), grid.warps, grid.stages)
        loaded = self.gpu.kernel(variant)
        self._add(loaded, grid, [*arguments, *loaded.last_arguments])


class Direct(Program):
    """Queues each launch now. Its tensors last until another program takes the same room."""

    def __init__(self, gpu: Gpu, room: Buffer) -> None:
        super().__init__(gpu)
        self._room, self._used = room, 0

    def new(self, rows: Count, width: int, dtype: str = "float32") -> Tensor:
        start, self._used = self._used, self._used + aligned(rows.plus * width * itemsize(dtype))
        assert self._used <= self._room.size
        return Tensor(self._room.address + start, dtype)

    def _add(self, kernel: Kernel, grid: Grid, arguments: list[Argument]) -> None:
        if grid.fewest <= (count := grid.items.plus) <= grid.most:
            programs = min(-(-count // grid.per) * grid.times, grid.programs)
            cells = list(map(fixed, arguments))
            driver.launch(kernel.function, programs, kernel.threads, kernel.shared_bytes, cells)


def fixed(argument: Argument) -> int:
    """Of one that depends on no value of a graph."""
    if isinstance(argument, Tensor):
        return argument.address
    return argument.plus if isinstance(argument, Count) else argument


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def power_of_two(number: int) -> int:
    """The first that is not below it."""
    return 1 << (number - 1).bit_length()


def _type(value: Argument | float) -> str:
    if isinstance(value, Tensor):
        return f"*{_TYPES[value.dtype]}{ALIGNED}"
    if isinstance(value, float):
        return "fp32"
    return "i32" + ALIGNED * (isinstance(value, int) and value % 16 == 0)


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
