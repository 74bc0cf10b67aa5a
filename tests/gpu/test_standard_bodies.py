"""An operator without a CUDA kernel would run on the CPU, with a copy there and back."""

import json
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
import onnxruntime as ort
import pytest

from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.graphs import reducer_graphs
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.runtime.card import HEAD_FILE, TRUNK_FILE
from tests.support import checkpoints

KERNELS = json.loads(Path(__file__).with_name("cuda_kernels.json").read_text())


def typed_nodes(proto):
    assert proto.opset_import[0].version == KERNELS["opset"]
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(proto, check_type=True)).graph
    return [node for node in graph.all_nodes() if node.op_type != "Constant"]


def type_name(kind):
    if isinstance(kind, ir.SequenceType):
        return f"seq({type_name(kind.elem_type)})"
    return f"tensor({kind.dtype.name.lower()})"


def type_variables(node):
    schema = onnx.defs.get_schema(node.op_type, KERNELS["opset"])
    return [[x.type_str for x in formals] for formals in (schema.inputs, schema.outputs)]


def lacks_a_kernel(node):
    used = [
        (names[min(at, len(names) - 1)], type_name(value.type))  # The last may stand for many.
        for names, values in zip(type_variables(node), (node.inputs, node.outputs), strict=True)
        for at, value in enumerate(values)
        if value is not None and value.name
    ]
    return not any(
        all(kind in kernel[name].split() for name, kind in used if name in kernel)
        for kernel in KERNELS["operators"].get(node.op_type, [])
    )


def strays(proto):
    return {node.op_type for node in typed_nodes(proto) if lacks_a_kernel(node)}


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_build_for_a_gpu_has_only_operators_with_cuda_kernels(tmp_path, family, precision):
    folder = built_model(str(checkpoints.write(family, tmp_path)), Recipe(precision, for_gpu=True))
    for name in TRUNK_FILE, HEAD_FILE:
        assert not strays(onnx.inliner.inline_local_functions(onnx.load(folder / name)))


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_so_have_the_bodies_of_a_build_for_the_cpu(tmp_path, family, precision):
    """Once a stock ONNX Runtime has written them out, and has unpacked the weights."""
    folder = built_model(str(checkpoints.write(family, tmp_path)), Recipe(precision))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for name in TRUNK_FILE, HEAD_FILE:
        options.optimized_model_filepath = str(tmp_path / name)
        ort.InferenceSession(folder / name, options, ["CPUExecutionProvider"])
        proto = onnx.load(tmp_path / name, load_external_data=False)
        assert not strays(proto)
        assert "Transpose" not in {node.op_type for node in proto.graph.node}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_so_has_the_reducer(dtype):
    extras = "row_moment", "target_ranks", "marked_sum"
    graphs = [reducer_graphs.summarise(dtype, 400, extras, every_row=x) for x in (False, True)]
    for graph in *graphs, reducer_graphs.take(dtype, 400):
        assert not strays(onnx.load_from_string(graph.to_bytes()))


def test_a_missing_operator_or_type_is_noticed():
    graph = Graph()
    floats = graph.op("Det", graph.input("square", ir.DataType.FLOAT, 2, 2))
    graph.op("Relu", graph.cast(floats, ir.DataType.INT16))
    assert strays(onnx.load_from_string(graph.to_bytes())) == {"Det", "Relu"}
