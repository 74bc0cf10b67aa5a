"""A graph's weights, each of which goes to the GPU when a kernel first needs it."""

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
        self._gpu = gpu
        self._tensors: dict[object, Tensor] = {}
        self._matrices: dict[object, Rows] = {}

    def tensor(self, weight: Value | None) -> Tensor | None:
        if weight is None or (stored := weight.const_value) is None:
            return None
        if stored not in self._tensors:
            self._tensors[stored] = Tensor(Buffer.of(self._gpu, array_of(stored)))
        return self._tensors[stored]

    def matrix(self, weight: Value, precision: str) -> Rows:
        stored = weight.const_value
        assert stored is not None
        if stored not in self._matrices:
            self._matrices[stored] = uploaded(self._gpu, array_of(stored), precision)
        return self._matrices[stored]

    def forget(self) -> None:
        """Each then lasts only as long as a node that reads it."""
        self._tensors, self._matrices = {}, {}


def array_of(tensor: ir.TensorProtocol) -> Array:
    """The library's own mapping would keep a file open for each of hundreds of weights."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    dtype, shape = tensor.dtype.numpy(), tensor.shape.numpy()
    return np.asarray(np.memmap(tensor.path, dtype, "r", tensor.offset or 0, shape))
