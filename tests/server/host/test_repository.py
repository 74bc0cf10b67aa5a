import asyncio

import numpy as np
import onnx.parser
import pytest

from logitree import InvalidRequestError, ServerError
from logitree_nodes import ModelError
from logitree_server.host.repository import Repository
from tests.support.repositories import ensemble, node, tensors, write

X = np.ones((1, 2), np.float32)
MEET = """
(folder.parents[1] / f".{folder.parent.name}").touch()
for _ in range(2000):
    if len(list(folder.parents[1].glob(".*"))) == 2:
        return {"y": x}
    time.sleep(0.01)
raise TimeoutError
"""


def infer(root, model, *inputs, outputs=()):
    async def together(repository):
        calls = (repository.infer(model, {"x": x}, outputs) for x in inputs or [X])
        return await asyncio.gather(*calls, return_exceptions=bool(inputs))

    with Repository(root) as repository:
        results = asyncio.run(together(repository))
    return results if inputs else results[0]


def test_steps_run_in_dependency_order_and_ensembles_nest(tmp_path):
    node(tmp_path, "add")
    node(tmp_path, "double", 'return {"y": x * 2}')
    ensemble(tmp_path, "inner", ("double", "t", "y"), ("add", "x", "t"))
    ensemble(tmp_path, "a_outer", ("inner", "x", "t"), ("inner", "t", "y"))
    assert infer(tmp_path, "a_outer")["y"].tolist() == [[10, 10]]


def test_independent_steps_run_at_the_same_time(tmp_path):
    node(tmp_path, "left", MEET)  # Each returns only once the other has started.
    node(tmp_path, "right", MEET)
    ensemble(tmp_path, "both", ("left", "x", "a"), ("right", "x", "b"), outputs="ab")
    assert infer(tmp_path, "both").keys() == {"a", "b"}


def test_a_step_that_nobody_asked_for_is_skipped(tmp_path):
    node(tmp_path, "add")
    node(tmp_path, "broken", 'raise KeyError("/secret/path")')
    ensemble(tmp_path, "both", ("add", "x", "a"), ("broken", "x", "b"), outputs="ab")
    assert infer(tmp_path, "both", outputs=["a"]).keys() == {"a"}
    with pytest.raises(ServerError, match=r"^model 'broken' failed with KeyError$"):
        infer(tmp_path, "both")


def test_a_nodes_errors_reach_their_own_callers(tmp_path):
    body = """
    if x.min() < 0:
        raise InputError("negative")
    return {"y": x if x.any() else x.astype(int)}
    """
    node(tmp_path, "picky", body, "dynamic_batching {}")
    refused, good, wrong = infer(tmp_path, "picky", -X, X, 0 * X)
    assert (type(refused), str(refused), good["y"].tolist()) == (
        InvalidRequestError,
        "negative",
        [[1, 1]],
    )
    assert (type(wrong), "must be FP32" in str(wrong)) == (ServerError, True)


def test_a_refusal_keeps_its_row_through_a_node_that_calls_another(tmp_path):
    body = """
    from logitree_nodes.tensors.rows import naming_request
    with naming_request(3):
        raise InputError("negative")
    """
    node(tmp_path, "picky", body)
    node(tmp_path, "outer", 'return self.setup.call("picky", {"x": x}, ["y"])')
    with pytest.raises(InvalidRequestError, match=r"^request 3: negative$") as refusal:
        infer(tmp_path, "outer")
    assert (refusal.value.index, refusal.value.cause) == (3, "negative")


def test_a_quick_node_gets_only_small_requests_on_the_event_loop(tmp_path):
    body = 'import threading\nreturn {"y": x * (threading.current_thread().name == "MainThread")}'
    model = node(tmp_path, "quick", body) / "model.py"
    model.write_text(model.read_text() + "Custom.quick = True")
    small, large = infer(tmp_path, "quick", X, np.ones((1, 2000), np.float32))
    assert small["y"].all() and not large["y"].any()


def test_a_node_that_panics_goes_on_serving(tmp_path):
    node(tmp_path, "rash", 'if x.min() < 0: raise BaseException\nreturn {"y": x}')
    panicked, good = infer(tmp_path, "rash", -X, X)
    assert (type(panicked), good["y"].tolist()) == (ServerError, [[1, 1]])


def test_an_onnx_model_is_batched_across_callers(tmp_path):
    """Its output is a table's entries, plus 100 for each row of the run that they were in."""
    config = 'backend: "onnxruntime" dynamic_batching { max_queue_delay_microseconds: 300000 }\n'
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        lookup (int64[B, N] x) => (int64[B, N] y) <int64[3] table = {5, 6, 7}, int64 k = {100}> {
            found = Gather(table, x)
            rows = Shape<end = 1>(x)
            extra = Mul(rows, k)
            y = Add(found, extra)
        }""")
    onnx.save(model, write(tmp_path, "lookup", config + tensors(datatype="INT64")) / "model.onnx")
    inputs = [[0]], [[1, 2]], [[1], [2]], [[0]] * 6
    results = [result["y"].tolist() for result in infer(tmp_path, "lookup", *map(np.array, inputs))]
    assert results == [[[305]], [[106, 107]], [[306], [307]], [[605]] * 6]
    good, bad = infer(tmp_path, "lookup", np.array([[0]]), np.array([[9]]))
    assert (good["y"].tolist(), type(bad)) == ([[105]], InvalidRequestError)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("add", "x", "y"), ("add", "a", "b"), ("add", "b", "a")], "cycle: add -> add"),
        ([("dag", "x", "y")], "ensembles form a cycle: dag -> dag"),
        ([("add", "t", "y")], "no step produces tensor 't'"),
        ([("add", "x", "t")], "no step produces tensor 'y'"),
        ([("add", "x", "y"), ("add", "x", "y")], "'y' has more than one source"),
        ([("whole", "x", "y")], r"'x' is FP32 \[-1, -1\], but input 'x' of 'whole' is INT64"),
        ([("binary", "x", "y")], "nothing is mapped to input 'z'"),
        ([("other", "x", "y")], "'other' has no input 'x'"),
        ([("absent", "x", "y")], "'absent', which is not in the repository"),
    ],
)
def test_a_bad_dag_is_refused_at_start(tmp_path, steps, cause):
    node(tmp_path, "add")
    node(tmp_path, "whole", datatype="INT64")
    node(tmp_path, "binary", inputs="xz")
    node(tmp_path, "other", inputs="z")
    ensemble(tmp_path, "dag", *steps)
    with pytest.raises(ModelError, match=f"^cannot load model 'dag': .*{cause}"):
        Repository(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("sequence_batching { direct {} }", "sequence_batching.direct"),
        ("dynamic_batching { priority_levels: 2 }", "dynamic_batching.priority_levels"),
        ('input { name: "r" data_type: TYPE_FP32 dims: 1 reshape {} }', "input.reshape"),
        ('input { name: "r" data_type: TYPE_BF16 dims: 1 }', "TYPE_BF16"),
        ("instance_group { count: 2 }", "instance_group.count"),
        ('name: "another"', "not its folder's"),
        ("max_batch_sise: 3", "max_batch_sise"),
    ],
)
def test_a_config_field_that_would_be_ignored_is_refused_by_name(tmp_path, config, cause):
    node(tmp_path, "add", config=config)
    with pytest.raises(ModelError, match=cause):
        Repository(tmp_path)


def test_a_model_written_for_triton_alone_is_told_what_to_change(tmp_path):
    (node(tmp_path, "raw") / "model.py").write_text("import triton_python_backend_utils")
    with pytest.raises(ModelError, match=r"needs Triton.*triton_model"):
        Repository(tmp_path)


def test_an_override_needs_a_parameter_to_replace(tmp_path):
    body = 'return {"y": x * self.setup.integer("factor", 1)}'
    node(tmp_path, "scale", body, 'parameters { key: "factor" value { string_value: "2" } }')
    with Repository(tmp_path, {"factor": "3"}) as repository:
        assert asyncio.run(repository.infer("scale", {"x": X}, []))["y"].tolist() == [[3, 3]]
    with pytest.raises(ModelError, match="has the parameter cache_mb"):
        Repository(tmp_path, {"cache_mb": "3"})
