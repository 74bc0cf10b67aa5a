"""Reads `[NAME=]MODEL...`."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from logitree_nodes import ModelError

_LONGEST = 96  # As in a Hugging Face id.
_SAFE = re.compile(rf"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9._-]{{0,{_LONGEST - 1}}}(?<!\.)")


def named_models(words: Sequence[str], taken: Collection[str]) -> dict[str, str]:
    """By name. A lone model that is given none has only the plain names, which are `taken`."""
    models: dict[str, str] = {}
    for given, model in map(split, words):
        if given is None and len(words) == 1:
            return {"": model}
        name = default_name(model) if given is None else given
        check_name(name, taken, models)
        models[name] = model
    return models


def split(word: str) -> tuple[str | None, str]:
    """A path that exists is a MODEL as a whole, whatever is in it."""
    name, equals, model = word.partition("=")
    if not equals or os.path.exists(os.path.expanduser(word)):  # noqa: PTH110, PTH111  Path's raise.
        return None, word
    if not _SAFE.fullmatch(name):
        raise ModelError(f"{word} is no file or folder, and as NAME=MODEL {_unsafe(name)}")
    if not model:
        raise ModelError(f"{word} has no MODEL after the =")
    return name, model


def default_name(model: str) -> str:
    """The last part of an id or a path. Exports are all `model.onnx`, so theirs is the folder's."""
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if path.suffix == ".onnx":
        path = path.parents[1] if path.parent.name == "onnx" else path.parent
    name = re.sub(r"[^A-Za-z0-9._-]+|\.{2,}", "-", path.name.removesuffix(".gguf"))
    return name[:_LONGEST].strip("._-") or "model"


def check_name(name: str, taken: Collection[str], others: Collection[str]) -> None:
    """Case does not count, since a name becomes a folder's on any disk."""
    if (end := name.rpartition(".")[2].lower()) in taken:
        raise ModelError(
            f"a model cannot be named {name!r}, since {end} is one of its own parts: "
            "give it another name, as NAME=MODEL"
        )
    if name.lower() in map(str.lower, others):
        raise ModelError(f"two models are named {name!r}: give each its own name, as NAME=MODEL")


def _unsafe(name: str) -> str:
    return (
        f"its name cannot be {name!r}: a name has up to {_LONGEST} letters, digits, '_', '-' and "
        "single dots, starts with a letter or a digit, and does not end in a dot"
    )
