"""Reads a config.pbtxt, and refuses what this host would otherwise ignore."""

from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from logitree_nodes import ModelError

ModelConfig = Any  # tritonclient's generated message, which has no type information.

_TENSOR = {"name", "data_type", "dims"}
_HONOURED = {
    "ModelConfig": {
        *("name", "platform", "backend", "max_batch_size", "input", "output", "parameters"),
        *("dynamic_batching", "ensemble_scheduling", "instance_group", "default_model_filename"),
        *("model_transaction_policy", "sequence_batching"),
    },
    "ModelInput": _TENSOR | {"optional", "allow_ragged_batch"},
    "ModelOutput": _TENSOR,
    "ModelDynamicBatching": {"max_queue_delay_microseconds"},
    "ModelSequenceBatching": {"max_sequence_idle_microseconds", "oldest"},
    "StrategyOldest": {"max_candidate_sequences"},
    "ModelEnsembling": {"step"},
    "Step": {"model_name", "model_version", "input_map", "output_map"},
    "ModelInstanceGroup": {"name", "kind", "count"},
}


def parse_config(folder: Path) -> ModelConfig:
    """With all that Triton may be told."""
    path = folder / "config.pbtxt"
    try:
        config = deepcopy(_parsed(path.read_text(encoding="utf-8-sig")))
    except FileNotFoundError:
        raise ModelError(f"{folder} has no config.pbtxt: add one, or move the folder out") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"cannot read {path}: save it as UTF-8") from None
    except text_format.ParseError as error:
        raise ModelError(f"cannot read {path}, at line {error} Mend it, or build again") from None
    if config.name not in ("", folder.name):
        raise ModelError(f"its name is {config.name!r}, which is not its folder's")
    config.name = folder.name
    return config


def read_config(folder: Path) -> ModelConfig:
    config = parse_config(folder)
    if unknown := list(_unhonoured(config)):
        raise ModelError(f"the embedded host does not implement {', '.join(unknown)}")
    if any(group.kind == group.KIND_GPU for group in config.instance_group):
        raise ModelError("the embedded host does not implement instance_group.kind KIND_GPU")
    return config


@lru_cache(maxsize=256)
def _parsed(text: str) -> ModelConfig:
    """The parser is in Python, and would be most of a small model's swap."""
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def _unhonoured(message: Any, prefix: str = "") -> Iterator[str]:
    for field, value in message.ListFields():
        if field.name not in _HONOURED[message.DESCRIPTOR.name]:
            yield prefix + field.name
        elif field.message_type and field.message_type.name in _HONOURED:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _unhonoured(item, f"{prefix}{field.name}.")
