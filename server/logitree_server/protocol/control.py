"""The model repository extension, in the fields that both protocols use."""

from collections.abc import Mapping
from typing import Any

from logitree.core.errors import InvalidRequestError
from logitree_server.host.catalog import Catalog


async def index(catalog: Catalog, *, ready: bool) -> list[dict[str, str]]:
    """As Triton does, it leaves out the fields that are empty."""
    return [
        {field: value for field, value in entry._asdict().items() if value}
        for entry in sorted(await catalog.index())
        if entry.state == "READY" or not ready
    ]


async def load(catalog: Catalog, name: str, parameters: Mapping[str, Any]) -> None:
    """Triton's parameters, `config` and `file:`, would let a caller run code of its own."""
    if parameters:
        raise InvalidRequestError(
            f"a load takes no parameter {min(parameters)[:100]!r}: "
            "a model's config and files come from the repository's folder alone"
        )
    await catalog.load(_checked(name))


async def unload(catalog: Catalog, name: str, parameters: Mapping[str, Any]) -> None:
    if unknown := parameters.keys() - {"unload_dependents"}:
        raise InvalidRequestError(
            f"an unload takes no parameter {min(unknown)[:100]!r}, only unload_dependents"
        )
    if not isinstance(dependents := parameters.get("unload_dependents", False), bool):
        raise InvalidRequestError("unload_dependents must be true or false")
    await catalog.unload(_checked(name), dependents)


def check_repository(name: str) -> None:
    if name:
        raise InvalidRequestError("there is one repository: leave repository_name empty")


def _checked(name: str) -> str:
    if not name or name.startswith(".") or {"/", "\\"} & set(name) or not name.isprintable():
        raise InvalidRequestError(
            f"{name[:100]!r} is not a model's name: give one from the repository's index"
        )
    return name
