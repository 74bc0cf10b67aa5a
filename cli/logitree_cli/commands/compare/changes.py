"""The rows that changed, as JSON Lines or a table."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec

from logitree_cli.commands.compare.pairs import Pair
from logitree_cli.jobs.requests.groups import as_text
from logitree_cli.jobs.writers import tables
from logitree_cli.jobs.writers.drafts import ELSEWHERE, WriteError, is_stream, write_whole
from logitree_cli.jobs.writers.formats import Format
from logitree_cli.jobs.writers.layout import FORMAT_VERSION
from logitree_cli.terminal import shown_json
from logitree_nodes.runtime.disk import writing


def change(pair: Pair) -> dict[str, Any] | None:
    """A row has changed if its answer has, or its sum where it has no answer."""
    if not _has_changed(pair):
        return None
    a, b = (x.answer | _findings(x.values) | {"over_ctx": x.over_ctx} for x in pair)
    row = {"i": pair.a.i} | ({} if pair.a.key is None else {"key": pair.a.key})
    for name in (name for name in a | b if name != "over_ctx" or a[name] or b[name]):
        row |= {f"{name}_a": a.get(name), f"{name}_b": b.get(name)}
        if name in ("sum", "margin") and name in a and name in b:
            row["difference"] = b[name] - a[name]
    for name, value in (pair.b.copied | pair.a.copied).items():
        while name in row or name == "difference":
            name = f"input_{name}"
        row[name] = value
    return row | {"format_version": FORMAT_VERSION}


def _has_changed(pair: Pair) -> bool:
    a, b = pair
    if a.over_ctx or b.over_ctx:
        return a.over_ctx != b.over_ctx
    if "index" in a.answer:
        return bool(a.answer["index"] != b.answer["index"])
    if "text" in a.answer:  # A CSV guards some texts with a quote.
        return len({as_text(x.answer["text"]).removeprefix("'") for x in pair}) > 1
    if sums := pair.values().get("sum"):
        return sums[0] != sums[1]
    return a.values.keys() != b.values.keys()


def _findings(values: Mapping[str, float]) -> dict[str, Any]:
    names = {"accuracy": "correct", "win_rate": "correct", "margin": "margin", "sum": "sum"}
    return {own: values[name] for name, own in names.items() if name in values}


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
