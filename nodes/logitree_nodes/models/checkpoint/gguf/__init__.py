"""A GGUF file, as the Hugging Face folder that it stands for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader
from tokenizers import Tokenizer

from logitree_nodes.models.checkpoint.gguf import settings, tensors, vocabulary
from logitree_nodes.models.checkpoint.tensors import Tensor
from logitree_nodes.runtime.node import ModelError


class Gguf:
    def __init__(self, shards: Sequence[Path]) -> None:
        readers = list(map(_opened, shards))
        try:
            self._keys = {name: field.contents() for name, field in readers[0].fields.items()}
            self._stored = {x.name: x for reader in readers for x in reader.tensors}
            config = settings.config(self._keys, self._stored) | vocabulary.special_ids(self._keys)
            self.files: dict[str, dict[str, Any]] = {
                "config.json": config,
                "tokenizer_config.json": vocabulary.tokenizer_config(self._keys),
            }
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(
                f"{shards[0]} is not a whole language model ({type(error).__name__}: {error}): "
                "convert it again"
            ) from None

    def tokenizer(self) -> Tokenizer:
        return vocabulary.tokenizer(self._keys)

    def tensors(self) -> dict[str, Tensor]:
        return tensors.as_in_transformers(self._stored, self.files["config.json"])


class _Reader(GGUFReader):
    def __setattr__(self, name: str, value: object) -> None:
        """It slices its file for each token, which takes far longer as a `memmap`."""
        super().__setattr__(name, np.asarray(value) if name == "data" else value)


def _opened(path: Path) -> GGUFReader:
    try:
        reader = _Reader(path)
    except (LookupError, ValueError) as error:
        raise ModelError(
            f"cannot read {path}, which is cut short, damaged or of a newer kind ({error}): "
            "download it again, or upgrade the gguf package"
        ) from None
    if reader.byte_order != "I":
        raise ModelError(f"{path} is big-endian: convert it with gguf-convert-endian")
    return reader
