"""The JSON files of a folder."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from logitree_nodes.runtime.node import ModelError

T = TypeVar("T")


def read_json(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return msgspec.convert(json.loads(text), dict[str, Any])  # Some hold Infinity.
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a JSON object: {error}") from None


def typed(fields: object, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{name} has a setting that logitree cannot use: {error}") from None
