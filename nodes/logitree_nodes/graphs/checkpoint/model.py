"""The settings of a checkpoint's text model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from logitree_nodes.graphs.checkpoint.files import read_json, typed
from logitree_nodes.graphs.checkpoint.wrappers import text_config

T = TypeVar("T")

CONFIG_FILE = "config.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        stored = self.read_json(CONFIG_FILE) if self.has(CONFIG_FILE) else {}
        inner = text_config(stored)
        self.wrapper: str | None = stored["model_type"] if inner else None
        self.config = inner or stored

    def path(self, name: str) -> Path:
        return self.folder / name

    def has(self, name: str) -> bool:
        return self.path(name).exists()

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path(name))

    def settings(
        self, kind: type[T], name: str = CONFIG_FILE, aliases: Mapping[str, str] | None = None
    ) -> T:
        """A file as a typed struct, whose defaults and aliases are those of transformers."""
        if name == CONFIG_FILE:
            fields = self.config
        else:
            fields = self.read_json(name) if self.has(name) else {}
        renamed = {own: fields[alias] for alias, own in (aliases or {}).items() if alias in fields}
        return typed(fields | renamed, kind, name)
