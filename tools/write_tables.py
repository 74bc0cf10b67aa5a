"""Writes the tables of fields and tensors in docs/api.md: python -m tools.write_tables

A comment such as `<!-- fields Score -->` or `<!-- tensors choose -->` stands above each table.
"""

import re
from pathlib import Path

import msgspec

from logitree.core.fields import Field, declared
from logitree.core.generation import GenerationRequest
from logitree.core.requests import Message, Part
from logitree.core.results import Candidate, Stats, Verification
from logitree.core.routes import ROUTES
from logitree.core.routes.score import Turn, Word
from logitree_server.host.config import read_config

_ROOT = Path(__file__).parents[1]
PAGE = _ROOT / "docs/api.md"

_TABLE = re.compile(r"^(<!-- (fields|tensors) (.*) -->\n)(?:\|.*\n)*", re.MULTILINE)
_KINDS = [GenerationRequest, Part, Message, Candidate, Verification, Turn, Word, Stats]
_KINDS += [kind for route in ROUTES for kind in (route.request, route.result)]
_ROUTES = {route.request: f"`{route.path}`" for route in ROUTES} | {GenerationRequest: "generation"}
_INTERNAL = "lease", "card"
_TYPES = {"Bool": "boolean", "Int": "integer", "Float": "number", "Str": "string", "Dict": "object"}
_BOUNDS = {"gt": "above", "ge": "from", "le": "to"}


def written(page: str) -> str:
    def table(mark: re.Match[str]) -> str:
        head, *rows = (_fields if mark[2] == "fields" else _tensors)(mark[3].split())
        lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in [head, *rows]]
        return mark[1] + "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:], ""])

    return _TABLE.sub(table, page)


def _fields(names: list[str]) -> list[list[str]]:
    """Of several requests, a field that they share stands once, with the routes that take it."""
    kinds = [next(kind for kind in _KINDS if kind.__name__ == name) for name in names]
    rows: dict[tuple[str, str, str], list[type]] = {}
    for kind in kinds:
        for name, field in declared(kind).items():
            types = " or ".join(map(_type, field.types))
            about = field.about + (_default(field) if kind in _ROUTES else "")
            rows.setdefault((f"`{name}`", types, about), []).append(kind)
    if len(kinds) == 1:
        return [["field", "type", "meaning"], *map(list, rows)]
    return [["field", "type", "meaning", "for"]] + [
        [*row, "all" if own == kinds else ", ".join(map(_ROUTES.get, own))]
        for row, own in rows.items()
    ]


def _type(info: msgspec.inspect.Type) -> str:
    if hasattr(info, "values"):
        return ", ".join(f"`{value}`" for value in info.values)
    if hasattr(info, "item_type"):
        return f"[{_type(info.item_type)}]"
    if hasattr(info, "types"):
        return " or ".join(map(_type, info.types))
    if hasattr(info, "cls"):
        return info.cls.__name__.lower()
    words = _TYPES.get(type(info).__name__.removesuffix("Type"), "any")
    for bound, word in _BOUNDS.items():
        if (limit := getattr(info, bound, None)) is not None:
            words += f" {word} {limit}"
    return words + ", not empty" * bool(getattr(info, "min_length", 0))


def _default(field: Field) -> str:
    if field.default in (None, (), "", msgspec.NODEFAULT, msgspec.UNSET):
        return ""
    return f" Default `{msgspec.json.encode(field.default).decode()}`."


def _tensors(models: list[str]) -> list[list[str]]:
    rows = [["model", "", "type and shape", "tensors"]]
    for model in models:
        config = read_config(_ROOT / "model_repository" / model)
        for side, tensors in ("in", config.input), ("out", config.output):
            groups: dict[str, list[str]] = {}
            for x in tensors:
                if x.name not in _INTERNAL and not x.name.endswith("_copy"):
                    kind = x.DESCRIPTOR.fields_by_name["data_type"].enum_type
                    name = kind.values_by_number[x.data_type].name[5:].replace("STRING", "BYTES")
                    shape = ["B"] * bool(config.max_batch_size) + list(map(str, x.dims))
                    mark = "" if getattr(x, "optional", True) else "**"
                    group = groups.setdefault(f"{name} [{','.join(shape)}]", [])
                    group.append(f"{mark}`{x.name}`{mark}")
            for at, (spec, names) in enumerate(sorted(groups.items())):
                title = f"`{model}`" * (side == "in" and not at)
                rows.append([title, side * (not at), spec, ", ".join(names)])
    return rows


if __name__ == "__main__":
    PAGE.write_text(written(PAGE.read_text()))
