"""What a model is loaded from, and how to tell that it has changed."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from logitree_nodes import ModelError
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.card import CARD_FILE, TOKENIZER_FILE, Card
from logitree_nodes.runtime.disk import reading, stamp
from logitree_server.host.config import ModelConfig, read_config


class Source(NamedTuple):
    """Two are equal if loading either would give the same model."""

    config: ModelConfig
    folder: Path  # Of its version.
    files: Mapping[str, tuple[int, ...]]
    vocabulary: Mapping[str, object]  # What its files tell of the tokenizer that they are for.

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")

    @property
    def reads_build(self) -> bool:
        return "model_dir" in self.config.parameters


class Sources(Protocol):
    folder: Path

    def names(self) -> list[str]: ...

    def read(self, name: str) -> Source:
        """Only for one of `names`, so that a caller's text never becomes a path."""

    def refresh(self, name: str) -> None:
        """Before this model, or this language model, is loaded on request."""


class Folder:
    """`overrides` replace the value of a parameter in every model that declares it."""

    def __init__(self, folder: Path, overrides: Mapping[str, str]) -> None:
        self.folder, self._overrides = folder.absolute(), overrides
        if not any(folder.glob("*/config.pbtxt")):
            raise ModelError(f"{folder} is not a model repository: it has no */config.pbtxt")

    def names(self) -> list[str]:
        with reading(self.folder):
            found = [path.name for path in self.folder.iterdir() if path.is_dir()]
        return sorted(name for name in found if not name.startswith("."))

    def read(self, name: str) -> Source:
        return self.source(read_config(self.folder / name), latest_version(self.folder / name))

    def refresh(self, name: str) -> None:
        pass

    def source(self, config: ModelConfig, version: Path, **own: str) -> Source:
        for name, value in {**self._overrides, **own}.items():
            if name in config.parameters:
                config.parameters[name].string_value = value
        paths = [config.parameters.get(name) for name in ("model_dir", "model_path")]
        read = {version, *(version / path.string_value for path in paths if path is not None)}
        return Source(config, version, _stamps(read), _vocabulary(config, version))


def latest_version(model: Path) -> Path:
    versions = [path.name for path in model.iterdir() if path.name.isdecimal()]
    return model / max(versions, key=int, default="1")


def _vocabulary(config: ModelConfig, version: Path) -> dict[str, object]:
    """Of the files that `logitree build` has written, and that are not for users to edit."""
    if "model_dir" not in config.parameters:
        return {}
    built = digests.read(folder := version / config.parameters["model_dir"].string_value)
    found: dict[str, object] = (
        {TOKENIZER_FILE: built[TOKENIZER_FILE].digest} if TOKENIZER_FILE in built else {}
    )
    if CARD_FILE in built and not built[CARD_FILE].editable:
        card = Card.read(folder)
        found[CARD_FILE] = card.vocabulary, card.banned_ids, card.word_starts
    return found


def _stamps(places: Collection[Path]) -> dict[str, tuple[int, ...]]:
    paths = list(places)
    for place in places:
        for folder, _, names in os.walk(place):
            if Path(folder).name != "__pycache__":
                paths += [Path(folder, name) for name in names]
    return {str(path): stamp(path) for path in paths if path.is_file()}
