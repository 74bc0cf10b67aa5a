"""The settings of a checkpoint's text model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from logitree_nodes.models.checkpoint.adapter import Adapter
from logitree_nodes.models.checkpoint.files import read_json, typed
from logitree_nodes.models.checkpoint.gguf import Gguf
from logitree_nodes.models.checkpoint.merging import resized
from logitree_nodes.models.checkpoint.wrappers import text_config
from logitree_nodes.runtime.card import StateTokens

T = TypeVar("T")

CONFIG_FILE, _GENERATION = "config.json", "generation_config.json"
_OF_A_TOKENIZER = "tokenizer.json", "tokenizer_config.json", "vocab.json", "added_tokens.json"
_ALSO_ALONE = _GENERATION, "chat_template.jinja"  # A LoRA may have these, and no tokenizer.


class _Inputs(msgspec.Struct):
    state_tokens: StateTokens | None = None


class Checkpoint:
    """With an adapter, it is the merged model. `folder` is where the tokenizer is.

    With a GGUF file, nothing else of the folder counts.
    """

    def __init__(
        self, base: Path, adapter: Adapter | None = None, gguf: Gguf | None = None
    ) -> None:
        self.base, self.adapter, self.gguf, self.folder = base, adapter, gguf, base
        if adapter and any((adapter.folder / name).exists() for name in _OF_A_TOKENIZER):
            self.folder = adapter.folder
        stored = self.read_json(CONFIG_FILE) if self.has(CONFIG_FILE) else {}
        inner = text_config(stored)
        self.wrapper: str | None = stored["model_type"] if inner else None
        self.config = inner or stored
        if adapter:
            state = self.settings(_Inputs).state_tokens
            self.config |= resized(adapter, state.count if state else 0)

    def path(self, name: str) -> Path:
        if name in _ALSO_ALONE and self.adapter and (own := self.adapter.folder / name).exists():
            return own
        return (self.base if name in (CONFIG_FILE, _GENERATION) else self.folder) / name

    def has(self, name: str) -> bool:
        return name in self.gguf.files if self.gguf else self.path(name).exists()

    def read_json(self, name: str) -> dict[str, Any]:
        return self.gguf.files[name] if self.gguf else read_json(self.path(name))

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
