"""Decides which weights of a folder or a Hub repository are used."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from logitree_nodes.builder.exports import ExportFile, pick_export
from logitree_nodes.builder.recipe import Recipe
from logitree_nodes.graphs.checkpoint import SAFETENSORS, Checkpoint, weight_files
from logitree_nodes.graphs.families import FAMILIES, family_of
from logitree_nodes.runtime.disk import reading
from logitree_nodes.runtime.node import ModelError


def chosen_export(checkpoint: Checkpoint, names: Collection[str], recipe: Recipe) -> str | None:
    """The ONNX file among `names` to run, or None for safetensors, which win in a known family."""
    packable = str(checkpoint.config.get("model_type")) in FAMILIES and SAFETENSORS & set(names)
    export: str | None = recipe.weights
    if recipe.weights == "safetensors" or (recipe.weights == "auto" and packable):
        export = None
    elif recipe.weights in ("auto", "onnx"):
        export = pick_export(names)
        if not export and recipe.weights == "onnx":
            raise ModelError("the model has no .onnx file: leave out --weights")
    if recipe.weights == "safetensors" and not SAFETENSORS & set(names):
        raise ModelError("the model has no safetensors: leave out --weights")
    if not export:
        family_of(checkpoint)
    elif recipe.precision != "float32":
        raise ModelError(f"{export} runs in the types that it has: leave out --precision")
    return export


def weight_names(folder: Path, recipe: Recipe) -> list[str]:
    """The files that a build takes its weights from."""
    with reading(folder):
        checkpoint = Checkpoint(folder)
        if export := chosen_export(checkpoint, file_names(folder), recipe):
            return export_names(folder, export)
        return [path.name for path in weight_files(checkpoint)]


def export_names(folder: Path, export: str) -> list[str]:
    data = ExportFile(folder / export).data_files()
    return [export, *(str(PurePosixPath(export).parent / name) for name in data)]


def file_names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in (*folder.glob("*"), *folder.glob("onnx/*"))]
