"""Makes the node that a model's config and version folder describe."""

import importlib.util
import sys
from pathlib import Path

from logitree_nodes import ModelError, Node, Setup
from logitree_server.host.config import ModelConfig
from logitree_server.host.node_calls import NodeCalls
from logitree_server.host.onnx_node import OnnxNode

_HOW = "must set TritonPythonModel = triton_model(a logitree_nodes.Node class)"


def load_node(config: ModelConfig, folder: Path, calls: NodeCalls) -> Node:
    if config.backend == "python":
        parameters = {name: value.string_value for name, value in config.parameters.items()}
        node_class = _import_node(folder / (config.default_model_filename or "model.py"))
        return node_class(Setup(folder, parameters, calls.call, calls.start))
    if config.backend == "onnxruntime" or config.platform == "onnxruntime_onnx":
        if config.parameters:
            raise ModelError("the embedded host does not implement parameters for ONNX models")
        path = folder / (config.default_model_filename or "model.onnx")
        return OnnxNode(path, config.max_batch_size)
    raise ModelError(
        f"the embedded host runs python, onnxruntime and ensemble models, "
        f"not {config.backend or config.platform!r}"
    )


def _import_node(path: Path) -> type[Node]:
    spec = importlib.util.spec_from_file_location(f"logitree_model_{path.parts[-3]}", path)
    if not (path.is_file() and spec and spec.loader):
        raise ModelError(f"{path} is missing")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As on Triton, it may import the files beside it.
    try:
        spec.loader.exec_module(module)
    except ModuleNotFoundError as error:
        if error.name == "triton_python_backend_utils":
            raise ModelError(f"{path} needs Triton. To run on both hosts it {_HOW}") from None
        raise
    finally:
        sys.path.remove(str(path.parent))
    node_class = getattr(getattr(module, "TritonPythonModel", None), "node_class", None)
    if not (isinstance(node_class, type) and issubclass(node_class, Node)):
        raise ModelError(f"{path} {_HOW}")
    return node_class
