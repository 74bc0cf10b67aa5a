"""Matrices on the GPU, in the forms that kernels hand to each other."""

from typing import Any, NamedTuple

import numpy as np

from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import Gpu
from logitree_nodes.backends.cuda.program import Count, Direct, Grid, Program, Tensor, power_of_two
from logitree_nodes.kernels.cuda import rows as kernels
from logitree_nodes.runtime.arrays import Array

ONE_TERM, TWO_TERMS = "one term", "two terms"
"""Forms beside float32, float16 and bfloat16: a row is a scale times float16 terms."""

_TERMS = {ONE_TERM: 1, TWO_TERMS: 2}
_ROW_NUMBERS = 1024  # That a program takes at least, of kernels that take whole rows.


class Rows(NamedTuple):
    data: Tensor
    rows: Count
    width: int
    form: str = "float32"
    scales: Tensor | None = None

    @staticmethod
    def new(program: Program, rows: Count, width: int, form: str = "float32") -> "Rows":
        terms, stride = _TERMS.get(form, 0), _stride(width, form)
        data = program.new(rows, stride * max(terms, 1), "float16" if terms else form)
        return Rows(data, rows, width, form, program.new(rows, 1) if terms else None)

    @property
    def stride(self) -> int:
        return _stride(self.width, self.form)

    @property
    def terms(self) -> int:
        """0 if it has no scales."""
        return _TERMS.get(self.form, 0)


def factor_form(precision: str) -> str:
    """That in which a product takes its rows."""
    return TWO_TERMS if precision == "float32" else precision


def whole_rows(rows: Count, width: int) -> tuple[Grid, dict[str, int]]:
    """The grid and the tile of a kernel that takes them."""
    height = max(_ROW_NUMBERS // (columns := power_of_two(width)), 1)
    warps = min(max(columns // 512, 4), 16)
    return Grid(rows, per=height, warps=warps), {"BM": height, "BN": columns}


def move(
    program: Program, source: Rows, target: Rows, rows: Count | None = None, **steps: Any
) -> Rows:
    """The source's rows lie with no gaps. `steps` are further arguments of the kernel."""
    grid, tile = whole_rows(rows or target.rows, source.width)
    program.launch(
        kernels.move,
        grid,
        source=source.data,
        out=target.data,
        scales=target.scales,
        rows=grid.items,
        width=source.width,
        stride=target.stride,
        TERMS=target.terms,
        **{"REPEAT": 1} | tile | steps,
    )
    return target


def converted(program: Program, rows: Rows, form: str) -> Rows:
    if rows.form == form:
        return rows
    return move(program, rows, Rows.new(program, rows.rows, rows.width, form))


def uploaded(gpu: Gpu, matrix: Array, precision: str) -> Rows:
    """Weights for products. For float32, those that were stored in 16 bits need a single term."""
    (height, width), dtype = matrix.shape, matrix.dtype.name
    if precision != "float32":
        gap = _stride(width, dtype) - width
        padded = np.pad(matrix, [(0, 0), (0, gap)]) if gap else matrix
        return Rows(Tensor(Buffer.of(gpu, padded), dtype), Count(height), width, dtype)
    form = TWO_TERMS if dtype == "float32" else ONE_TERM
    data = Buffer(gpu, 2 * height * _stride(width, form) * _TERMS[form])
    scales = Buffer(gpu, 4 * height)
    target = Rows(Tensor(data, "float16"), Count(height), width, form, Tensor(scales))
    source = Rows(Tensor(Buffer.of(gpu, matrix), dtype), Count(height), width)
    return move(Direct(gpu, data), source, target)


def _stride(width: int, form: str) -> int:
    """Of a term. ONNX Runtime's own operators read float32, so that has no gaps."""
    return width if form == "float32" else width + -width % 16
