"""Runs one operator: on its standard body, or on the kernel of each instruction set."""

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.kernels.loader import library
from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import Linear

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def weight(array, stored="float32"):
    array = np.asarray(array).astype(DTYPES[stored]).astype(np.float32)
    return Weight("weight", array.shape, lambda: array, stored=stored)


def linear(random, inputs, outputs, stored="float32", *, bias=False):
    matrix = random.normal(size=(inputs, outputs)) / np.sqrt(inputs)
    matrix[random.random(matrix.shape) < 0.002] *= 30
    matrix[random.random(matrix.shape) < 0.02] *= 1e-5  # Subnormal in float16.
    matrix[:, random.random(outputs) < 0.05] = 0
    return Linear(weight(matrix, stored), weight(random.normal(size=outputs)) if bias else None)


def awkward_rows(random, count, width, *, finite=False):
    """Some rows have an outlier, some are zeros, and some have an infinity or a NaN."""
    rows = random.normal(size=(count, width)).astype(np.float32)
    for row in rows:
        kind = random.integers(3 if finite else 0, 15)
        if kind < 5:
            row[random.integers(width)] = [np.inf, -np.inf, np.nan, 3e3, -1e5][kind]
        elif kind == 5:
            row[random.integers(width) * random.integers(2) :] = 0
    return rows


def bits(array):
    """Processors disagree about the sign and the payload of a NaN."""
    return np.where(array == array, array, np.nan).tobytes()


class Operator:
    """`write(graph, **inputs)` gives the outputs, or None if it has declared them itself."""

    def __init__(self, write, **inputs):
        graph, self.inputs = Graph(), inputs
        values = {
            name: graph.input_of_any_rank(name, DataType.from_numpy(array.dtype))
            for name, array in inputs.items()
        }
        for at, result in enumerate(write(graph, **values) or []):
            graph.output(result, f"result{at}", DataType.FLOAT, "rows", f"width{at}")
        self._graph = graph.to_bytes()

    def run(self, isa, threads=1, **others):
        session = Session(self._graph, Device(threads=threads, isa=isa))
        return session.run(self.inputs | others, *session.outputs)

    def body(self, **others):
        return self.run(None, **others)

    def kernel(self, **others):
        """What every set gives, whatever the threads."""
        sets = library().sets
        first, *rest = (self.run(isa, 1 + at % 3, **others) for at, isa in enumerate(sets))
        for isa, results in zip(sets[1:], rest, strict=True):
            assert list(map(bits, results)) == list(map(bits, first)), isa
        return first
