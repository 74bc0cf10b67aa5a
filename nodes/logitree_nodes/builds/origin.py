"""Where a model's files are, and for a LoRA, where those of its base are."""

import logging
import os
from pathlib import Path

from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.models.checkpoint import SAFETENSORS
from logitree_nodes.models.checkpoint.adapter import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    LoraConfig,
)
from logitree_nodes.models.checkpoint.tensors import Tensor, read_tensors
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)


class Origin:
    """A folder. `hub.Repository` is one whose weights come only when they are fetched."""

    is_local = True

    def __init__(self, folder: Path) -> None:
        self.folder, self.names = folder, file_names(folder)

    def fetch(self, *names: str) -> None:
        pass

    def tensors(self, path: Path) -> dict[str, Tensor]:
        return read_tensors(path)

    def outline(self, name: str, scratch: Path) -> Path:
        """A file that has at least this one's header and size."""
        return self.folder / name

    def size(self, name: str) -> int:
        return (self.folder / name).stat().st_size

    @property
    def is_adapter(self) -> bool:
        """A merged model is often saved into the folder of its LoRA."""
        is_whole = any(name in SAFETENSORS or name.endswith(".onnx") for name in self.names)
        return ADAPTER_CONFIG in self.names and not is_whole

    def base(self, recipe: Recipe) -> str | None:
        """Of a LoRA: an absolute path, or a Hugging Face id."""
        if recipe.base is None and not self.is_adapter:
            if ADAPTER_CONFIG in self.names:
                _log.warning("Using the model's own weights: to merge its LoRA, pass --base")
            return None
        if ADAPTER_CONFIG not in self.names:
            raise ModelError(f"the model has no {ADAPTER_CONFIG}, so it is no LoRA: omit --base")
        settings = LoraConfig.read(self.folder)
        if ADAPTER_WEIGHTS not in self.names:
            raise ModelError(
                f"the LoRA has no {ADAPTER_WEIGHTS}. logitree does not load a pickled "
                "adapter_model.bin: save it again with PEFT's save_pretrained"
            )
        if recipe.weights not in ("auto", "safetensors"):
            raise ModelError("a LoRA is merged into safetensors: leave out --weights")
        return recipe.base or self._named_base(settings)

    def _named_base(self, settings: LoraConfig) -> str:
        if not (name := settings.base_model_name_or_path):
            raise ModelError(f"{ADAPTER_CONFIG} has no base_model_name_or_path: pass --base")
        if self.is_local and os.path.isdir(name):  # noqa: PTH112  Path's raises for odd names.
            return str(Path(name).resolve())
        if name.startswith(("/", ".", "~")):  # A file from the Hub never picks a folder here.
            raise ModelError(f"the LoRA was trained on the folder {name}: pass its model as --base")
        return f"{name}@{settings.revision}" if settings.revision else name


def file_names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in (*folder.glob("*"), *folder.glob("onnx/*"))]
