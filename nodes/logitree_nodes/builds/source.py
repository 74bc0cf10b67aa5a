"""Decides which weights of a folder or a Hub repository are used."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from logitree_nodes.builds.exports import ExportFile, pick_export
from logitree_nodes.builds.gguf_files import is_gguf, pick_gguf, shards
from logitree_nodes.builds.identity import Identity, identify
from logitree_nodes.builds.origin import file_names
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.models.checkpoint import SAFETENSORS, Checkpoint, weight_files
from logitree_nodes.models.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from logitree_nodes.models.checkpoint.gguf import Gguf
from logitree_nodes.models.checkpoint.tensors import read_tensors
from logitree_nodes.models.families import FAMILIES, family_of
from logitree_nodes.runtime.disk import reading
from logitree_nodes.runtime.node import ModelError

_PICKLE = re.compile(r"(model[^/]*\.bin|\.pth?|\.ckpt)$")


def chosen_gguf(names: Collection[str], recipe: Recipe) -> str | None:
    """If one is named, or the model has no other weights."""
    if is_gguf(recipe.weights):
        return pick_gguf(names, recipe.weights)
    if recipe.weights != "auto" or not any(map(is_gguf, names)):
        return None
    has_others = {*SAFETENSORS, ADAPTER_CONFIG} & set(names) or pick_export(names)
    return None if has_others else pick_gguf(names)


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
        _check_buildable(checkpoint, names)
    elif recipe.precision != "float32":
        raise ModelError(f"{export} runs in the types that it has: leave out --precision")
    return export


def _check_buildable(checkpoint: Checkpoint, names: Collection[str]) -> None:
    if SAFETENSORS & set(names):
        family_of(checkpoint)
    elif pickles := sorted(name for name in names if _PICKLE.search(name)):
        family_of(checkpoint)  # Converting them would not help.
        raise ModelError(
            f"the model has no model.safetensors, and logitree does not load pickled weights such "
            f"as {pickles[0]}: convert them with transformers' save_pretrained, or name a revision "
            "that has safetensors"
        )
    else:
        family_of(checkpoint)
        raise ModelError("the model has no model.safetensors: name one that has its weights")


def checkpoint_in(folder: Path, recipe: Recipe) -> Checkpoint:
    """Once all of it has been fetched."""
    if is_gguf(recipe.weights):
        return Checkpoint(folder, gguf=Gguf([folder / name for name in shards(recipe.weights)]))
    if base := recipe.local_base:
        return Checkpoint(base, Adapter(folder, read_tensors(folder / ADAPTER_WEIGHTS)))
    return Checkpoint(folder)


def identity_of(folder: Path, recipe: Recipe) -> Identity:
    if template := recipe.chat_template:
        return identity_of(folder, replace(recipe, chat_template=None)).including(template)
    if is_gguf(recipe.weights):
        return identify(folder, shards(recipe.weights), recipe.precision, settings=())
    if base := recipe.local_base:
        own = identify(folder, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], recipe.precision)
        return own.upon(identity_of(base, replace(recipe, base=None)))
    return identify(folder, _weight_names(folder, recipe), recipe.precision)


def _weight_names(folder: Path, recipe: Recipe) -> list[str]:
    """The files that a build takes its weights from."""
    with reading(folder):
        checkpoint = Checkpoint(folder)
        if export := chosen_export(checkpoint, file_names(folder), recipe):
            return export_names(folder, export)
        return [path.name for path in weight_files(checkpoint)]


def export_names(folder: Path, export: str) -> list[str]:
    data = ExportFile(folder / export).data_files()
    return [export, *(str(PurePosixPath(export).parent / name) for name in data)]
