"""A model's fingerprint, from the contents of the files that its build reads."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from logitree_nodes.runtime.disk import reading, stamp

SETTINGS = (
    "added_tokens.json",
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_DECIDING = "model.safetensors", "model.safetensors.index.json", "*.onnx", "onnx/*.onnx"


class Identity(msgspec.Struct, frozen=True):
    fingerprint: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")]  # It names a folder.
    weights: list[str]  # Their paths within the folder.
    stamps: str  # Of the files, from before they were read.
    base: "Identity | None" = None  # Of a LoRA.

    def holds(self, folder: Path, base: Path | None = None) -> bool:
        """Whether the folders are as they were, without reading their files."""
        if self.base and not (base and self.base.holds(base)):
            return False
        return self.stamps == _stamps(folder, self.weights)

    def upon(self, base: "Identity") -> "Identity":
        return replace(self.including(base.fingerprint), base=base)

    def including(self, text: str) -> "Identity":
        both = hashlib.sha256(f"{self.fingerprint} {text}".encode())
        return replace(self, fingerprint=both.hexdigest()[:16])


def identify(
    folder: Path, weights: list[str], precision: str, settings: Sequence[str] = SETTINGS
) -> Identity:
    """Result files keep fingerprints, so one that is computed otherwise ends their resuming."""
    stamps = _stamps(folder, weights)
    settings = [name for name in settings if os.path.lexists(folder / name)]
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(_sha256, (folder / name for name in (*settings, *weights))))
    whole = hashlib.sha256(" ".join([precision, *settings, *digests]).encode())
    return Identity(whole.hexdigest()[:16], weights, stamps)


def _sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(folder: Path, weights: list[str]) -> str:
    """Also of the files whose coming or going decides which weights are used."""
    with reading(folder):
        paths = {folder / name for name in (*SETTINGS, *weights)}
        paths.update(path for pattern in _DECIDING for path in folder.glob(pattern))
        stamps = [(path, stamp(path)) for path in sorted(paths) if path.exists()]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()
