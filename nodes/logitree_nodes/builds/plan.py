"""Which files a model is built from. All that can be refused is, before gigabytes are fetched."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from logitree_nodes.builds.gguf_files import shards
from logitree_nodes.builds.hub import Repository
from logitree_nodes.builds.origin import Origin
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.source import chosen_export, chosen_gguf, export_names
from logitree_nodes.models.checkpoint import Checkpoint, weight_files
from logitree_nodes.models.checkpoint.adapter import ADAPTER_WEIGHTS
from logitree_nodes.models.checkpoint.weights import INDEX_FILE, WHOLE_FILE
from logitree_nodes.runtime.node import ModelError


class BuildPlan(NamedTuple):
    origin: Origin  # Of the model, or of a LoRA's base.
    export: str | None = None
    adapter: Origin | None = None
    base: str | None = None  # As it is named.
    gguf: str | None = None


def plan(model: Path | str, recipe: Recipe) -> BuildPlan:
    """`model` is a folder, or an id."""
    own = Origin(model) if isinstance(model, Path) else Repository(model)
    if not recipe.base and (gguf := chosen_gguf(own.names, recipe)):
        return BuildPlan(own, gguf=gguf)
    if not (name := own.base(recipe)):
        return BuildPlan(own, _chosen(own, recipe))
    with _as_base(name):
        base = Origin(Path(name)) if Path(name).is_absolute() else Repository(name)
        if base.is_adapter:
            raise ModelError("it is a LoRA itself")
        if _chosen(base, replace(recipe, weights="auto", precision="float32")):
            raise ModelError(
                "it runs only as an ONNX export, and a LoRA is merged into safetensors"
            )
    return BuildPlan(base, None, own, name)


def download(model: Path | str, recipe: Recipe) -> tuple[Path, Recipe]:
    """The recipe comes back naming the weights, of which a folder may hold others, and its base."""
    origin, export, adapter, base, gguf = plan(model, recipe)
    if gguf:
        origin.fetch(*shards(gguf))
        return origin.folder, replace(recipe, weights=gguf)
    with _as_base(base) if base else nullcontext():
        if export:
            origin.fetch(export)
            origin.fetch(*export_names(origin.folder, export))
        else:
            origin.fetch(*(path.name for path in weight_files(Checkpoint(origin.folder))))
    if not adapter:
        return origin.folder, replace(recipe, weights=export or "safetensors")
    adapter.fetch(ADAPTER_WEIGHTS)
    return adapter.folder, replace(recipe, base=str(origin.folder.absolute()))


def _chosen(origin: Origin, recipe: Recipe) -> str | None:
    export = chosen_export(Checkpoint(origin.folder), origin.names, recipe)
    if not export and WHOLE_FILE not in origin.names:
        origin.fetch(INDEX_FILE)
    return export


@contextmanager
def _as_base(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"cannot use the LoRA's base {name} (--base names another): {error}"
        ) from None
