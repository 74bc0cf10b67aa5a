"""What the server says about itself and its models, in the fields that both protocols use."""

import asyncio
from importlib.metadata import version
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from logitree_server.host.catalog import Catalog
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
    "statistics",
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


async def statistics(catalog: Catalog, name: str, model_version: str) -> Any:
    """With no name, those of every model."""
    models = {name: catalog.find(name, model_version)} if name else dict(catalog.models)
    found = await asyncio.gather(*(model.statistics() for model in models.values()))
    for own, (key, model) in zip(found, models.items(), strict=True):
        own.name, own.version = key, model.version
    return pb.ModelStatisticsResponse(model_stats=sorted(found, key=lambda own: own.name))


def _tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": spec.datatype, "shape": list(spec.shape)}
        for name, spec in specs.items()
    ]
