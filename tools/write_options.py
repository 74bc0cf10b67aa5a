"""Writes the fields of `RowOptions` into the configs: python -m tools.write_options

Each run of lines that end in the mark is replaced by one such line for every option.
"""

import re
from pathlib import Path

from logitree_nodes.scoring.rules import RowOptions

_REPOSITORY = Path(__file__).parents[1] / "model_repository"
_MARK = "  # Row option."
_MARKED = re.compile(rf"(?:^.*{re.escape(_MARK)}\n)+", re.MULTILINE)
_TYPES = {bool: "BOOL", bytes: "STRING", float: "FP64", int: "INT64"}


def outdated(options: type = RowOptions) -> dict[Path, str]:
    """The configs that must change, with their new texts."""

    def lines(old: re.Match[str]) -> str:
        line = _mapping if "input_map" in old[0] else _input
        return "".join(f"{line(*field)}{_MARK}\n" for field in options.__annotations__.items())

    texts = {path: path.read_text() for path in sorted(_REPOSITORY.glob("*/config.pbtxt"))}
    return {path: new for path, old in texts.items() if (new := _MARKED.sub(lines, old)) != old}


def _input(name: str, kind: type) -> str:
    return f'  {{ name: "{name}" data_type: TYPE_{_TYPES[kind]} dims: [1] optional: true }},'


def _mapping(name: str, _: type) -> str:
    return f'    input_map {{ key: "{name}" value: "{name}" }}'


if __name__ == "__main__":
    for path, text in outdated().items():
        path.write_text(text)
        print(f"Wrote {path}")
