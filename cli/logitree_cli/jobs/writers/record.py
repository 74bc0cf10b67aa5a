"""The `.resume` record that lies beside an unfinished file."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from logitree import InvalidRequestError, Stats
from logitree_cli.jobs.identity import AFRESH
from logitree_cli.jobs.summary.spread import Spread
from logitree_cli.jobs.summary.sums import Sums
from logitree_cli.jobs.summary.tally import Figures, Tally
from logitree_cli.jobs.writers.drafts import replacing

T = TypeVar("T")

FORMAT_VERSION = 4

OF_AN_EARLIER_RELEASE = (
    "An earlier release made the results so far. If CHANGELOG.md names a change to how your rows "
    f"are scored, {AFRESH}"
)


class Record(msgspec.Struct, frozen=True):
    format_version: int = FORMAT_VERSION
    run: str = ""  # The command, and the model's words.
    context: int = 0
    fingerprint: str = ""
    source: str = ""
    may_replace: bool = False
    replaces: bool = False  # So its rows wait beside the file, whatever the format.
    is_older: bool = False  # It was begun in an earlier format.
    has_first_layout: bool = False
    knows_few_suffixes: bool = False  # Before format 3, .gz and .arrow meant plain JSON Lines.
    size: int = 0
    lines: int = 0
    rejects_size: int = 0
    input_crc: int = 0
    output_crc: int = 0
    tally: Tally = Tally()

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(msgspec.json.encode(self))


class _FirstTally(msgspec.Struct):
    rows: int = 0
    over_ctx: int = 0
    judged: int = 0
    right: int = 0
    tokens: int = 0
    text_bytes: int = 0
    total: float | None = 0.0  # None once it is not finite.
    stats: Stats = Stats()
    unused: frozenset[str] = frozenset()


class _Versioned(msgspec.Struct):
    format_version: int


class _FirstRecord(msgspec.Struct):
    tally: _FirstTally


def decoded(data: bytes, kind: type[T], newest: int, name: object) -> T:
    """Any record of a run, a folder's too."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if not 1 <= version <= newest:
            raise InvalidRequestError(
                f"{name} has format {version}: use the logitree that began it, or {AFRESH}"
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise InvalidRequestError(f"{name} is damaged: {AFRESH}") from None


def read_record(path: Path) -> Record:
    """In today's format, whichever it was written in."""
    record = decoded(data := path.read_bytes(), Record, FORMAT_VERSION, path)
    if (version := record.format_version) == FORMAT_VERSION:
        return record
    record = replace(record, format_version=FORMAT_VERSION, is_older=True)
    if version == 3:
        return record
    if version == 1:
        first = decoded(data, _FirstRecord, version, path).tally
        tally = _upgraded(first, record.run.partition(" ")[0])
        record = replace(record, has_first_layout=True, lines=first.rows, tally=tally)
    tally = replace(record.tally, spread=Spread(lacks_rows=bool(record.tally.rows)))
    return replace(record, knows_few_suffixes=True, tally=tally)


def _upgraded(first: _FirstTally, command: str) -> Tally:
    """Format 1 kept no squares. A share needs none, but a perplexity loses its standard error."""
    scored, right = first.rows - first.over_ctx, first.right
    share = Sums(first.judged, right, first.judged, right, right, first.judged)

    def per(y: int) -> Sums:
        lost = int(first.total is None)
        return Sums(scored, first.total or 0.0, y, not_finite=lost, unsquared=scored)

    sums = {
        "score": {"greedy_accuracy": share, "sum": per(scored), "per_token": per(first.tokens)},
        "perplexity": {"per_token": per(first.tokens), "per_byte": per(first.text_bytes)},
    }.get(command, {"accuracy": share})
    whole = Figures(first.rows, first.over_ctx, sums={x: y for x, y in sums.items() if y.rows})
    return Tally(whole, {}, first.tokens * (command == "generate"), first.stats, first.unused)
