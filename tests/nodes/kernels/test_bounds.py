"""A graph may be damaged, and a layout wrong. Neither may make a kernel read out of bounds."""

import numpy as np
import pytest
from onnx_ir import DataType

from logitree_nodes.kernels.loader import library
from tests.support.operators import Operator


def floats(*shape):
    return np.ones(shape, np.float32)


TABLES = {"cosines": floats(9, 2), "sines": floats(9, 2)}
# The inputs in order, and the attributes, of a sound call.
SOUND = {
    "Norm": ({"rows": floats(3, 8), "scale": floats(4), "bias": floats(4)}, {"epsilon": 0.1}),
    "Rotation": (
        {"rows": floats(3, 8), "positions": np.array([0, 4, 8]), **TABLES},
        {"heads": 2, "interleaved": 0},
    ),
    "Product": (
        {
            "rows": floats(3, 8),
            "weights": np.ones((2, 32, 64), np.int16),
            "scales": floats(64),
            "bias": floats(64),
            "residual": floats(3, 40),
        },
        {"widths": [40], "gated": 0, "activation": "relu"},
    ),
    "Attention": (
        {
            "queries": floats(3, 8),
            "keys": floats(6, 4),
            "values": floats(6, 4),
            "positions": np.array([1, 1, 2]),
            "query_tokens": np.arange(3),
            "token_rows": np.arange(3),
            "key_slots": np.array([0, 5, 2, 3, 4]),
            "group_bounds": np.array([[1, 1, 3, 2, 5]]),
            "moved_bounds": np.array([[1, 0, 1, 0, 2]]),
            "key_shifts": np.array([8, 0]),
            **TABLES,
        },
        {"heads": 2, "kv_heads": 1, "window": 2, "scale": 1.0, "interleaved": 0},
    ),
    "Head": (
        {
            "rows": floats(3, 8),
            "whole_rows": np.array([2]),
            "reading_rows": np.array([0, 2]),
            "temperatures": np.ones((2, 1)),
            "top": np.array([40]),
            "places": np.array([[1, 39]]),
            "weights": np.ones((2, 32, 64), np.int16),
            "scales": floats(64),
            "bias": floats(64),
            "mean": floats(8, 1),
            "ranked": np.array([0]),
            "spreads": np.array([1]),
            "marks": floats(1, 40),
        },
        {"vocabulary": 40},
    ),
}
FAR = [-1, 1 << 31, (1 << 63) - 1, -(1 << 63)]


def run(kind, inputs, attributes):
    """The body is a stand-in, so that it is the kernel that sees what is wrong."""

    def write(graph, **values):
        def body(inner, rows, *_, **__):
            return [inner.op("Identity", rows) for _ in range(9 if kind == "Head" else 1)]

        first, *_ = graph.call(kind, body, *values.values(), **attributes)
        graph.output(first, "result", DataType.FLOAT, "rows", "width")

    return Operator(write, **inputs).run(library().sets[0], threads=2)


def refused(kind, inputs, attributes):
    with pytest.raises(RuntimeError, match=f"running {kind} node"):
        run(kind, inputs, attributes)


@pytest.mark.parametrize("kind", SOUND)
def test_an_index_out_of_range_is_an_error(kind):
    inputs, attributes = SOUND[kind]
    assert np.isfinite(*run(kind, inputs, attributes)).all()
    for name, array in inputs.items():
        for at in np.ndindex(array.shape) if array.dtype == np.int64 else ():
            just_past = [array[at] + 1] if array[at] == array.max() else []
            for index in *FAR, *just_past:
                (wrong := array.copy())[at] = index
                refused(kind, inputs | {name: wrong}, attributes)


@pytest.mark.parametrize("kind", SOUND)
def test_a_shape_that_does_not_fit_is_an_error(kind):
    inputs, attributes = SOUND[kind]
    free = {("Norm", "rows", 0), *(("Head", name, 0) for name in ("whole_rows", "ranked", "marks"))}
    free.add(("Product", "rows", 1))  # In int16, any width that fills as many blocks.
    for name, array in inputs.items():
        refused(kind, inputs | {name: array[None, None]}, attributes)
        for axis in range(array.ndim):
            if (kind, name, axis) not in free:
                refused(kind, inputs | {name: np.delete(array, -1, axis)}, attributes)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        *(("Product", {"widths": x}) for x in ([0], [-1], [65], [1 << 62], [8, 8], [8] * 4)),
        ("Product", {"gated": 1}),
        ("Product", {"activation": "mish"}),
        *(("Head", {"vocabulary": x}) for x in (0, -1, 65, 1 << 62)),
        *(("Rotation", {"heads": x}) for x in (0, -2, 3, 4)),
        *(("Attention", {x: y}) for x in ("heads", "kv_heads") for y in (0, -1, 3, 1 << 62)),
        ("Attention", {"window": -1}),
    ],
)
def test_an_attribute_out_of_range_is_an_error(kind, wrong):
    inputs, attributes = SOUND[kind]
    refused(kind, inputs, attributes | wrong)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
def test_weights_of_another_type_are_an_error(dtype):
    inputs, attributes = SOUND["Product"]
    refused("Product", inputs | {"weights": inputs["weights"].astype(dtype)}, attributes)
