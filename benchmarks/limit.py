"""The device's own rate of multiply-adds in float32, which no scorer can pass."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import parser
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.backends.selection import choose_device
from logitree_nodes.kernels.loader import choose_isa, library

_SECONDS = 0.5
_SIDE = 8192
_SQUARE = f"""
<ir_version: 11, opset_import: ["" : 23]>
square (float[{_SIDE},{_SIDE}] x) => (float[{_SIDE},{_SIDE}] y) {{ y = MatMul(x, x) }}
"""


def peak_rate(device_name: str) -> float:
    """FLOP/s. A CPU's is in registers alone, on all cores at once. A GPU's is a large MatMul's."""
    device = choose_device(device_name)
    if device.kind != "cpu":
        return _rate(_squaring(device))
    isa = choose_isa()
    with ThreadPoolExecutor(device.threads) as pool:
        return sum(pool.map(_rate, [lambda: library().multiply_add(isa, 10**6)] * device.threads))


def _rate(multiply_adds: Callable[[], float]) -> float:
    multiply_adds()
    done, started = 0.0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < _SECONDS:
        done += multiply_adds()
    return 2 * done / elapsed


def _squaring(device: Device) -> Callable[[], float]:
    session = Session(parser.parse_model(_SQUARE).SerializeToString(), device)
    numbers = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
    x = OrtValue.ortvalue_from_numpy(numbers, device.kind, device.index)
    y = device.empty(numbers.shape, np.float32)

    def square() -> float:
        session.run({"x": x}, into={"y": y})
        return _SIDE**3

    return square
