"""Builds a model, and loads it into the embedded host: for the command and the client alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from logitree_nodes import ModelError
from logitree_nodes.backends.cores import usable_cores
from logitree_nodes.backends.selection import check_device, check_threads, means_gpu
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.relevance.methods import SETTINGS
from logitree_nodes.runtime.disk import reading
from logitree_nodes.text.template import read_template
from logitree_server.host.choices import named_models
from logitree_server.host.repository import Repository

Options = Mapping[str, Any]
"""By the names of `logitree serve`'s flags. None is the same as leaving one out."""

_RECIPE = "precision", "weights", "context", "base", "chat_template"
_RERANKING = tuple(f"rerank_{name}" for name in SETTINGS)
_PARAMETERS = "device", "cache_mb", "threads", "max_queued_tokens", *_RERANKING
OPTIONS = *_RECIPE, *_PARAMETERS, "text_processes"
_CORES_FOR_EACH, _MOST_PROCESSES = 4, 4

_PACKAGES = Path(__file__).parents[2]
_IN_WHEEL = _PACKAGES / "logitree_cli/model_repository"

WIRING = _IN_WHEEL if _IN_WHEEL.exists() else _PACKAGES.parent / "model_repository"
"""logitree's own model repository, which has the configs but no model."""


def recipe_for(options: Options, model: str) -> Recipe:
    with reading(model):
        if not Path(model, "config.json").exists() and any(Path(model).glob("*/config.pbtxt")):
            raise ModelError(f"{model} is a repository: use `logitree serve --model-repository`")
    given = _given(options, _RECIPE)
    if (path := given.get("chat_template")) is not None:
        given["chat_template"] = read_template(Path(path))
    return Recipe(**given)


def built(options: Options, model: str) -> Path:
    for_gpu = means_gpu(options.get("device") or "auto")
    return built_model(model, replace(recipe_for(options, model), for_gpu=for_gpu))


def load(
    options: Options, model: str | Mapping[str, str] | None, folder: Path | None = None
) -> Repository:
    """Several models are by name."""
    if isinstance(model, Mapping):
        return load_all(options, named([f"{name}={x}" for name, x in model.items()]), folder)
    return load_all(options, {} if model is None else {"": model}, folder)


def named(words: Sequence[str]) -> dict[str, str]:
    """From `[NAME=]MODEL...`."""
    return named_models(words, [path.name for path in WIRING.iterdir()])


def load_all(
    options: Options, models: Mapping[str, str], folder: Path | None, *, control: bool = False
) -> Repository:
    """`models` are by name. Options replace the parameters of the same names."""
    overrides = {name: str(value) for name, value in _given(options, _PARAMETERS).items()}
    check_threads(options.get("threads") or 0)  # Before gigabytes are fetched and built.
    if device := options.get("device"):
        check_device(device)
    if not models and (flags := _given(options, _RECIPE)):
        raise ModelError(
            f"--{min(flags).replace('_', '-')} needs a MODEL: a repository is built already"
        )
    builders = {name: partial(built, options, x) for name, x in models.items()}
    if (count := options.get("text_processes")) is None:  # On a CPU, the model has every core.
        count = min(usable_cores() // _CORES_FOR_EACH, _MOST_PROCESSES)
        count *= bool(count and means_gpu(device or "auto"))
    with reading(folder := folder or WIRING):
        return Repository(
            folder, overrides, builders=builders, control=control, text_processes=count
        )


def _given(options: Options, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := options.get(name)) is not None}
