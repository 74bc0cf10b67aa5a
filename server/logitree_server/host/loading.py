"""Makes the node that a model's config and version folder describe."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from logitree_nodes import ModelError, Node, Setup
from logitree_server.host.config import ModelConfig
from logitree_server.host.onnx_node import OnnxNode

_HOW = "must set TritonPythonModel = triton_model(a logitree_nodes.Node class)"


def load_node(config: ModelConfig, setup: Setup) -> Node:
    folder = setup.folder
    if config.backend == "python":
        return _import_node(folder / (config.default_model_filename or "model.py"))(setup)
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
    _forget_modules(path.parents[1])
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As on Triton, it may import the files beside it.
    try:
        # Not from __pycache__, which misses an edit of the same size within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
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


def _forget_modules(model: Path) -> None:
    """The files that an earlier load imported from beside its model.py may have changed too."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and str(vars(module).get("__file__")).startswith(
            f"{model}{os.sep}"
        ):
            del sys.modules[name]
    importlib.invalidate_caches()
