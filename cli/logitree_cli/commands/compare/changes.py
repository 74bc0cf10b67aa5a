"""The rows that changed, as JSON Lines or a table."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec

from logitree_cli.commands.compare.matches import Match, inputs_of, letter, shared_values
from logitree_cli.commands.compare.results import Result, Value
from logitree_cli.jobs.requests.groups import as_text
from logitree_cli.jobs.writers import tables
from logitree_cli.jobs.writers.drafts import ELSEWHERE, WriteError, is_stream, write_whole
from logitree_cli.jobs.writers.formats import Format
from logitree_cli.jobs.writers.layout import FORMAT_VERSION
from logitree_cli.terminal import shown_json
from logitree_nodes.runtime.disk import writing

_NUMBERS = "margin", "sum", "mean_kl"


def change(match: Match) -> dict[str, Any] | None:
    """A row has changed if its answer has, or its sum where it has no answer."""
    if not any(has_changed(match[0], x) for x in match[1:]):
        return None
    runs = [x.answer | _findings(x.values) | {"over_ctx": x.over_ctx} for x in match]
    a, ends = runs[0], [f"_{letter(at).lower()}" for at in range(len(runs))]
    row = {"i": match[0].i} | ({} if match[0].key is None else {"key": match[0].key})
    for name in {name: None for own in runs for name in own if name != "over_ctx" or own[name]}:
        row |= {name + end: own.get(name) for end, own in zip(ends, runs, strict=True)}
        for end, own in zip(["", *ends[2:]], runs[1:], strict=True):
            if name in _NUMBERS and name in a and name in own:
                row[f"difference{end}"] = own[name] - a[name]
    for name, value in inputs_of(match).items():
        while name in row or name == "difference":
            name = f"input_{name}"
        row[name] = value
    return row | {"format_version": FORMAT_VERSION}


def has_changed(a: Result, b: Result) -> bool:
    if a.over_ctx or b.over_ctx:
        return a.over_ctx != b.over_ctx
    if "index" in a.answer:
        return bool(a.answer["index"] != b.answer["index"])
    if "text" in a.answer:  # A CSV guards some texts with a quote.
        return len({as_text(x.answer["text"]).removeprefix("'") for x in (a, b)}) > 1
    values = shared_values((a, b))
    if both := values.get("sum") or values.get("mean_kl"):
        return both[0].x != both[1].x
    return a.values.keys() != b.values.keys()


def _findings(values: Mapping[str, Value]) -> dict[str, Any]:
    names = {"accuracy": "correct", "win_rate": "correct"} | {x: x for x in _NUMBERS}
    return {own: values[name].x for name, own in names.items() if name in values}


def write_changes(rows: Sequence[Mapping[str, Any]], path: Path | None) -> None:
    lines = [msgspec.json.encode(row) + b"\n" for row in rows]
    if not (path or sys.stdout):
        raise WriteError("standard output is closed: name a file with -o")
    with writing(path or "standard output", ELSEWHERE, WriteError):
        if path is None:
            sys.stdout.buffer.writelines(map(shown_json, lines) if sys.stdout.isatty() else lines)
            sys.stdout.buffer.flush()
        elif not is_stream(path) and ((kind := Format.of(path)).codec or not kind.is_lines):
            if kind.is_typed:
                raise WriteError(f"compare writes no Arrow: {ELSEWHERE}, such as a .parquet")
            for at, (row, line) in enumerate(zip(rows, lines, strict=True)):
                tables.check_fit(kind.suffix, f"the row with i = {row['i']}", at, line)
            with NamedTemporaryFile(dir=path.parent) as waiting:
                waiting.writelines(lines)
                waiting.flush()
                kind.convert_into(Path(waiting.name), path)
        else:
            write_whole(path, b"".join(lines))
