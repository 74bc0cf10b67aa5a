"""What the server says about itself and its models, in the fields that both protocols use."""

from importlib.metadata import version
from typing import Any

from logitree_server.host.model import Model
from logitree_server.host.tensor_spec import TensorSpec

_EXTENSIONS = (
    "binary_tensor_data",
    "generate",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "sequence",
)


def server_metadata() -> dict[str, Any]:
    return {"name": "logitree", "version": version("logitree"), "extensions": _EXTENSIONS}


def model_metadata(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": [model.version],
        "platform": model.config.platform or model.config.backend,
        "inputs": _tensors(model.inputs),
        "outputs": _tensors(model.outputs),
    }


def _tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": spec.datatype, "shape": list(spec.shape)}
        for name, spec in specs.items()
    ]
