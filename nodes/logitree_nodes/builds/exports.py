"""A user's own ONNX file: which one it is, whether it can be fed, and its copy in a build."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import onnx_ir as ir
from google.protobuf.message import DecodeError

from logitree_nodes.runtime.card import EXPORT_FILE
from logitree_nodes.runtime.node import ModelError

_USUAL_NAMES = "model.onnx", "decoder_model.onnx", "decoder_model_merged.onnx"
_KNOWN_INPUTS = "input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch"
_PAST = "past"  # As in past_key_values.0.key.


def pick_export(names: Iterable[str]) -> str | None:
    """Of the paths in a folder or a Hub repository: the usual name, or else the only ONNX file."""
    found = sorted(name for name in names if name.endswith(".onnx"))
    for name in (folder + name for folder in ("", "onnx/") for name in _USUAL_NAMES):
        if name in found:
            return name
    if len(found) > 1:
        raise ModelError(f"there are several ONNX files: pass one to --weights: {', '.join(found)}")
    return next(iter(found), None)


class ExportFile:
    """Only the graph is read. Weights in other files are copied as they are."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._model = ir.load(path, format="protobuf")
        except FileNotFoundError:
            raise ModelError(f"{path} is missing") from None
        except (DecodeError, ValueError, ir.serde.SerdeError) as error:
            raise ModelError(f"cannot read {path} ({error}): export or download it again") from None

    def sizes(self) -> tuple[int | None, int | None]:
        """The length of the input and the width of the logits, where the graph fixes them."""
        graph = self._model.graph
        inputs = {value.name or "": value for value in graph.inputs if not value.is_initializer()}
        outputs = {value.name: value for value in graph.outputs}
        if "input_ids" not in inputs or "logits" not in outputs:
            raise ModelError(
                f"{self._path} must take input_ids and give logits, but takes {list(inputs)[:8]} "
                f"and gives {list(outputs)[:8]}"
            )
        if unknown := [n for n in inputs if n not in _KNOWN_INPUTS and not n.startswith(_PAST)]:
            raise ModelError(
                f"{self._path} takes {unknown[0]}, and logitree can feed only past keys and "
                f"values, {', '.join(_KNOWN_INPUTS)}"
            )
        logits = outputs["logits"]
        if logits.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            raise ModelError(f"{self._path} gives {logits.dtype} logits: export float32 or float16")
        return self._last_size(inputs["input_ids"], rank=2), self._last_size(logits, rank=3)

    def data_files(self) -> dict[str, int]:
        """The files that hold its weights, from its own folder, with the least size of each."""
        ends: dict[str, int] = {}
        for tensor in self._tensors():
            if isinstance(tensor, ir.ExternalTensor):
                location = PurePosixPath(tensor.location)
                if location.is_absolute() or ".." in location.parts:
                    raise ModelError(f"{self._path} keeps weights outside its folder: {location}")
                end = (tensor.offset or 0) + tensor.nbytes
                ends[str(location)] = max(ends.get(str(location), 0), end)
        return ends

    def copy_into(self, target: Path) -> None:
        copy = target / EXPORT_FILE
        copy.parent.mkdir()
        for name, least in self.data_files().items():
            if not (data := self._path.parent / name).is_file() or data.stat().st_size < least:
                raise ModelError(f"{data} is missing or cut short: export or download it again")
            (copy.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data, copy.parent / name)
        shutil.copyfile(self._path, copy)

    def _last_size(self, value: ir.Value, rank: int) -> int | None:
        if not value.shape:
            return None
        if len(value.shape) != rank:
            raise ModelError(f"{value.name} of {self._path} must have {rank} axes: {value.shape}")
        return size if isinstance(size := value.shape[-1], int) else None

    def _tensors(self) -> Iterator[ir.TensorProtocol | None]:
        for graph in self._model.graphs():
            yield from (value.const_value for value in graph.initializers.values())
            for attribute in (a for node in graph for a in node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.value
