"""ONNX Runtime's bare MatMul rate, which no scorer built on it can pass."""

import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device, choose_device
from logitree_nodes.backends.session import Session


def matmul_rate(shapes: list[tuple[int, int]], device_name: str) -> float:
    """FLOP/s over one layer's weight shapes, for three seconds at the best of three row counts."""
    device = choose_device(device_name)
    return max(_rate(shapes, device.plan.pass_tokens // part, device) for part in (4, 2, 1))


def _rate(shapes: list[tuple[int, int]], rows: int, device: Device) -> float:
    draw = np.random.default_rng(0)
    inputs = {f"x{width}": draw.random((rows, width), np.float32) for width, _ in shapes}
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", [f"x{a}", f"w{i}"], [f"y{i}"])
            for i, (a, _) in enumerate(shapes)
        ],
        "products",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(f"y{i}") for i in range(len(shapes))],
        [
            numpy_helper.from_array(draw.random(shape, np.float32), f"w{i}")
            for i, shape in enumerate(shapes)
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    session = Session(model.SerializeToString(), device)
    fed = {n: OrtValue.ortvalue_from_numpy(x, device.kind, device.index) for n, x in inputs.items()}
    products = {f"y{i}": device.empty((rows, b), np.float32) for i, (_, b) in enumerate(shapes)}
    session.run(fed, into=products)
    runs, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < 3:
        session.run(fed, into=products)
        runs += 1
    return runs * 2 * rows * sum(a * b for a, b in shapes) / elapsed
