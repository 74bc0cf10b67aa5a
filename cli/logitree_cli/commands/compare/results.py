"""Reads a file or a folder of results back, in any format that a run writes."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np

from logitree import Choice, Divergence, InvalidRequestError, Perplexity, Score
from logitree.core.fields import IDS, plain
from logitree_cli.jobs.commands import COMMANDS, Generated
from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.readers import read_rows
from logitree_cli.jobs.readers.compression import suffixes
from logitree_cli.jobs.readers.numbers import read_number
from logitree_cli.jobs.readers.rows import Reading, Row, plain_name
from logitree_cli.jobs.requests.shards import files_with_rows
from logitree_cli.jobs.writers.layout import FOR_TRAINERS, FORMAT_VERSION, JUDGEMENTS
from logitree_cli.jobs.writers.summary_file import is_summary

_READING = Reading(
    required=[],
    known=frozenset(),
    text_field="text",
    wanted=["i"],
    advice="give a file that score, choose, perplexity, divergence or generate wrote",
)
# The first of these that a row has all of says which command wrote it.
_SIGNS = {
    "score": {"over_ctx", "prompt_tokens", "continuation_ids"},
    "choose": {"over_ctx", "prompt_overlap"},
    "perplexity": {"sum", "token_count", "bits_per_byte"},
    "generate": {"text", "token_count", "prompt_tokens"},
    "divergence": {"over_ctx", "token_count"},
}
_FIELDS: dict[str, tuple[str, ...]] = {
    "score": (*Score.__struct_fields__, "token_count", "perplexity"),
    "choose": (*Choice.__struct_fields__, *JUDGEMENTS, "margin", *FOR_TRAINERS),
    "divergence": Divergence.__struct_fields__,
    "perplexity": Perplexity.__struct_fields__,
    "generate": (*Generated.__struct_fields__, "correct"),
}
_OF_TOKENS = (  # Of a divergence.
    ("same_top", "same_top", 1),
    ("against_perplexity", "against_logprobs", -1),
    ("perplexity", "logprobs", -1),
)
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


class Value(NamedTuple):
    """A row's part in a mean. A right answer is True, and a perplexity is its logarithm."""

    x: float
    weight: float = 1


class Result(NamedTuple):
    shard: str  # Its file within a folder.
    i: int
    key: Any
    command: str
    over_ctx: bool
    values: dict[str, Value]
    answer: dict[str, Any]  # What the model chose or wrote.
    copied: dict[str, Any]  # From the input row.

    @property
    def place(self) -> str:
        return f"{self.i} of {self.shard}" if self.shard else str(self.i)


def read_results(path: Path) -> list[Result]:
    if path.is_dir():
        shards = (x for x in files_with_rows(Location.local(path)) if not is_summary(path / x))
        results = [result for x in shards for result in _of_file(path / x, x)]
    else:
        results = _of_file(path, "")
    if not results:
        raise InvalidRequestError(f"{path} has no rows")
    if other := next((x for x in results if x.command != results[0].command), None):
        raise InvalidRequestError(
            f"{path} has results of both `{results[0].command}` and `{other.command}`: give one run"
        )
    return results


def _of_file(path: Path, shard: str) -> list[Result]:
    if path.with_name(f"{path.name}.resume").exists():
        raise InvalidRequestError(f"{path} is unfinished: run its command again to finish it")
    try:
        with path.open("rb") as file:
            return [
                _named_result(x, shard) for x in read_rows(file, suffixes(path).format, _READING)
            ]
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error}") from None


def _named_result(row: Row, shard: str) -> Result:
    # Exact names where they are intact, since a copied column may be `Sum`.
    is_intact = any({"i", *signs} <= row.columns.keys() for signs in _SIGNS.values())
    cells = {name if is_intact else plain_name(name): x for name, x in row.columns.items()}
    try:
        return _result(cells, shard)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{row.place}: {error}") from None


def _result(cells: Mapping[str, Any], shard: str) -> Result:
    if (i := _number(cells, "i")) is None or i % 1:
        raise InvalidRequestError(f"it has no whole number `i`: {_READING.advice}")
    if (version := _number(cells, "format_version") or 0) > FORMAT_VERSION:
        raise InvalidRequestError(f"it has format {version:g}: upgrade logitree")
    own = _FIELDS[command := _command(cells)]
    answer: dict[str, Any] = {"text": plain("text", cells["text"])} if command == "generate" else {}
    if command == "choose":
        answer = {"index": _number(cells, "index"), "choice": _cell(cells, "choice")}
    asked = COMMANDS[command].known - {"gold"}  # Which two runs may well differ in.
    copied = {
        name: plain(name, cell)
        for name, cell in cells.items()
        if name not in (*own, *asked, "format_version")
        and not (command == "choose" and name.startswith("p_"))
    }
    over_ctx = "over_ctx" in own and bool(_truth(cells, "over_ctx"))
    values = {} if over_ctx else dict(_values(cells, own))
    key = None if cells.get("key") == "" else plain("key", cells.get("key"))  # An empty cell.
    return Result(shard, int(i), key, command, over_ctx, values, answer, copied)


def _command(cells: Mapping[str, Any]) -> str:
    if command := next((name for name, signs in _SIGNS.items() if signs <= cells.keys()), None):
        return command
    if "surprisal" in cells:
        raise InvalidRequestError("it is a token or a word: compare runs that had no --per")
    raise InvalidRequestError(f"it is not a result: {_READING.advice}")


def _values(cells: Mapping[str, Any], own: tuple[str, ...]) -> Iterator[tuple[str, Value]]:
    def finite(name: str) -> float | None:
        number = _number(cells, name) if name in own else None
        return number if number is not None and math.isfinite(number) else None

    is_preference = "margin" in own and _has_margin(cells)
    for name in JUDGEMENTS:
        if name in own and (right := _truth(cells, name)) is not None:
            yield name.replace("correct", "win_rate" if is_preference else "accuracy"), Value(right)
    if is_preference and (margin := finite("margin")) is not None:
        yield "margin", Value(margin)
    count = finite("token_count")
    if "argmax" in own and _cell(cells, "argmax"):
        count = len(ids := _ids(cells, "continuation_ids"))
        if not _cell(cells, "turns"):
            yield "greedy_accuracy", Value(_ids(cells, "argmax") == ids)
    if count and (kl := finite("mean_kl")) is not None:
        yield "mean_kl", Value(kl, count)
        for name, field, sign in _OF_TOKENS:
            if (mean := _mean(cells, field)) is not None:
                yield name, Value(sign * mean, count)
    if (total := finite("sum")) is not None:
        if count:
            yield "perplexity", Value(-total / count, count)
        yield "sum", Value(total)
        if (per_byte := finite("bits_per_byte")) is not None:
            size = round(-total / math.log(2) / per_byte) if per_byte else 1
            yield "bits_per_byte", Value(per_byte, max(size, 1))


def _has_margin(cells: Mapping[str, Any]) -> bool:
    return "margin" in cells and _cell(cells, "choice") in ("chosen", "rejected", None)


def _cell(cells: Mapping[str, Any], name: str) -> Any:
    return None if (value := plain(name, cells.get(name))) == "" else value


def _number(cells: Mapping[str, Any], name: str) -> float | None:
    if (value := _cell(cells, name)) is None or type(value) in (int, float):
        return cast(float | None, value)
    if (number := read_number(name, str(value))) is None:
        raise InvalidRequestError(f"{name} is {str(value)[:100]!r}, and must be a number")
    return number


def _truth(cells: Mapping[str, Any], name: str) -> bool | None:
    if (value := _cell(cells, name)) is None:
        return None
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise InvalidRequestError(f"{name} is {str(value)[:100]!r}, and must be true or false")
    return truth


def _mean(cells: Mapping[str, Any], name: str) -> float | None:
    if not (value := _cell(cells, name)):
        return None
    try:
        mean = np.array(
            msgspec.json.decode(value) if isinstance(value, str) else value, float
        ).mean()
    except (TypeError, ValueError):
        raise InvalidRequestError(f"{name} must be a list of numbers") from None
    return float(mean) if math.isfinite(mean) else None


def _ids(cells: Mapping[str, Any], name: str) -> Any:
    value = _cell(cells, name)
    return IDS.read(name, msgspec.Raw(value) if isinstance(value, str) else value)
