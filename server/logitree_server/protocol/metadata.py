"""What the server says about itself and its models, in the fields that both protocols use."""

from importlib.metadata import version
from typing import Any

from logitree_server.host.catalog import Catalog
from logitree_server.host.model import Model
from logitree_server.host.tensor_spec import TensorSpec


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "generate", "model_configuration", "parameters", "sequence"]
    return {"name": "logitree", "version": version("logitree"), "extensions": extensions}


def model_metadata(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": [model.version],
        "platform": model.config.platform or model.config.backend,
        "inputs": _tensors(model.inputs),
        "outputs": _tensors(model.outputs),
    }


def repository_index(catalog: Catalog) -> list[dict[str, str]]:
    return [
        {"name": name, "version": model.version, "state": "READY"}
        for name, model in sorted(catalog.models.items())
    ]


def _tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": spec.datatype, "shape": list(spec.shape)}
        for name, spec in specs.items()
    ]
