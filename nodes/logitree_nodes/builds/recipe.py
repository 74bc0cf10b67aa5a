"""The choices that a build leaves to the user."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from logitree_nodes.runtime.node import ModelError


@dataclass(frozen=True)
class Recipe:
    precision: str = "float32"
    weights: str = "auto"  # Or safetensors, onnx, a file's path within the model, or :QUANT.
    context: int | None = None  # In place of the model's own.
    for_gpu: bool = False
    base: str | None = None  # Of a LoRA, in place of the one that it names.
    chat_template: str | None = None  # Its source, in place of all the model's own.

    @property
    def local_base(self) -> Path | None:
        """Once the base is found, a folder is named by its absolute path."""
        return Path(self.base) if self.base and Path(self.base).is_absolute() else None

    @property
    def in_matrices(self) -> bool:
        """Whether weights stay as their checkpoint has them, and are not packed for the C kernels.

        Any build runs on a GPU, but unpacking those weights takes 10 bytes for each.
        """
        return self.precision != "int16" and (self.for_gpu or self.precision != "float32")

    def __post_init__(self) -> None:
        path = PurePosixPath(self.weights)
        is_inside = not path.is_absolute() and ".." not in path.parts
        is_word = self.weights in ("auto", "safetensors", "onnx") or self.weights[:1] == ":"
        if not (is_word or (is_inside and path.suffix in (".onnx", ".gguf"))):
            raise ModelError(
                "--weights must be auto, safetensors, onnx, or the path of an .onnx or .gguf file "
                f"within the model's folder, not {self.weights!r}"
            )
