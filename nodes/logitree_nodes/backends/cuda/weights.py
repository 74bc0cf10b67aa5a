"""A graph's weights, each of which goes to the GPU when a kernel first needs it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import Gpu
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.rows import Rows, uploaded
from logitree_nodes.runtime.arrays import Array


class Weights:
    def __init__(self, gpu: Gpu) -> None:
        self._tensor: Callable[[Any], Tensor]
        self._matrix: Callable[[Any, str], Rows]
        self._tensor = cache(lambda tensor: Tensor(Buffer.of(gpu, array_of(tensor))))
        self._matrix = cache(lambda tensor, precision: uploaded(gpu, array_of(tensor), precision))

    def tensor(self, weight: Value | None) -> Tensor | None:
        return None if weight is None else self._tensor(weight.const_value)

    def matrix(self, weight: Value, precision: str) -> Rows:
        return self._matrix(weight.const_value, precision)


def array_of(tensor: ir.TensorProtocol) -> Array:
    """The library's own mapping would keep a file open for each of hundreds of weights."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    dtype, shape = tensor.dtype.numpy(), tensor.shape.numpy()
    return np.asarray(np.memmap(tensor.path, dtype, "r", tensor.offset or 0, shape))
