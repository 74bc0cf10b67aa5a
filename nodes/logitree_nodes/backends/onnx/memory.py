"""Tensors that stay on a device."""

from collections.abc import Sequence
from functools import cache

import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.session import ONNX_TYPES, Session
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.runtime.pages import untouched_zeros


class Memory:
    """On a GPU each tensor is the result of a small graph, whose arena takes no more than it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._filler = cache(lambda dtype: Session(_filler(dtype), device, exact=True))

    def zeros(self, shape: Sequence[int], dtype: str) -> OrtValue:
        if self._device.kind == "cpu":  # They take no memory until they are written.
            array = (untouched_zeros if self._device.swappable else np.zeros)(shape, dtype)
            array = array.view("uint16") if dtype == "bfloat16" else array
            return OrtValue.ortvalue_from_numpy_with_onnx_type(array, ONNX_TYPES[dtype])
        return self._filler(dtype).run_on_device(_filling(shape, 0), "filled")

    def prove(self) -> None:
        """Raises unless the device runs its kernels, and all that was started before them."""
        prover = Session(_filler("float32", reduced=True), self._device)
        [largest] = prover.run(_filling([3, 300], 7), "filled")
        if largest.tolist() != [[7]] * 3:
            raise ModelError(f"it gave {largest.ravel()} for three sevens")


def _filling(shape: Sequence[int], value: float) -> dict[str, np.ndarray]:
    return {"shape": np.array(shape, np.int64), "value": np.array([value], np.float32)}


def _filler(dtype: str, *, reduced: bool = False) -> bytes:
    """CUDA's reductions need cuDNN, which is loaded only at its first use."""
    from onnx_ir import DataType  # It takes a second to import.

    from logitree_nodes.graphs.graph import Graph

    graph, kind = Graph(), DataType(ONNX_TYPES[dtype])
    value = graph.cast(graph.input("value", DataType.FLOAT, 1), kind)
    filled = graph.op("Expand", value, graph.input("shape", DataType.INT64, "rank"))
    filled = graph.op("ReduceMax", filled, [1]) if reduced else filled
    graph.output_of_any_rank(filled, "filled", kind)
    return graph.to_bytes()
