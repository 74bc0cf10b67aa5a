"""Loads a model into the embedded host."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitree_nodes import ModelError
from logitree_nodes.backends.selection import check_device, check_threads, means_gpu
from logitree_nodes.builder.recipe import Recipe
from logitree_nodes.builder.store import built_model
from logitree_nodes.runtime.disk import reading
from logitree_server.host.repository import Repository

_RECIPE = "precision", "weights", "context", "base"
_PARAMETERS = "device", "cache_mb", "threads", "max_queued_tokens"
FLAGS = _RECIPE + _PARAMETERS
_PACKAGE = Path(__file__).parent
_IN_WHEEL, _IN_CHECKOUT = _PACKAGE / "model_repository", _PACKAGE.parents[1] / "model_repository"

WIRING = _IN_WHEEL if _IN_WHEEL.exists() else _IN_CHECKOUT
"""logitree's own model repository, which has the configs but no model."""


def recipe_for(arguments: Namespace, model: str) -> Recipe:
    with reading(model):
        if not Path(model, "config.json").exists() and any(Path(model).glob("*/config.pbtxt")):
            raise ModelError(f"{model} is a repository: use `logitree serve --model-repository`")
    return Recipe(**_given(arguments, _RECIPE))


def built(arguments: Namespace, model: str, device: str) -> Path:
    return built_model(model, replace(recipe_for(arguments, model), for_gpu=means_gpu(device)))


def load(arguments: Namespace, model: str | None, folder: Path | None = None) -> Repository:
    """Flags replace the parameters of the same names."""
    overrides = {name: str(value) for name, value in _given(arguments, _PARAMETERS).items()}
    check_threads(arguments.threads or 0)  # Before gigabytes are fetched and built.
    if arguments.device:
        check_device(arguments.device)
    if model is not None:
        overrides["model_dir"] = str(built(arguments, model, arguments.device or "auto"))
    elif flags := _given(arguments, _RECIPE):
        raise ModelError(f"--{min(flags)} needs a MODEL: a repository is built already")
    with reading(folder or WIRING):
        return Repository(folder or WIRING, overrides)


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
