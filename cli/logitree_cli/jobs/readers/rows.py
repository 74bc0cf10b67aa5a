"""What every reader gives, and what a command needs of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from logitree.core.errors import InvalidRequestError

MAX_ROW = 1 << 27
"""In characters, once unpacked, or in bytes of Arrow. enwik8, as one text, is within it."""

TOO_LONG = f"it is past the limit of {MAX_ROW:,} characters for a row"


class Stored(NamedTuple):
    """Where a row of Parquet or Arrow lies, with its types."""

    batch: Any  # A `pyarrow.RecordBatch`.
    at: int


class Row(NamedTuple):
    place: str  # Such as "line 3", as an editor or a spreadsheet would show it.
    fields: dict[str, Any]  # A value from JSON is still `msgspec.Raw`, to be copied exactly.
    columns: dict[str, Any]  # The same values, under the names that the file gives them.
    stored: Stored | None = None


class Bad(NamedTuple):
    """A row that cannot be used, though those after it can."""

    place: str
    cause: str
    content: Any  # Its columns, its cells or its text.

    def error(self) -> InvalidRequestError:
        return InvalidRequestError(f"{self.place}: {self.cause}")


def plain_name(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return "_".join(name.casefold().replace("-", " ").split())


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The rows that are wanted, and what the user has said about the file."""

    required: Sequence[Sequence[str]]  # One field of each of these.
    known: frozenset[str]
    doubtful: frozenset[str] = frozenset()  # Of those, the options that may be data of any type.
    text_field: str  # Where plain text goes.
    filled: bool = False  # Flags give every required field, so a table may lack those columns.
    renamed: Mapping[str, str] = field(default_factory=dict)  # From a column to its field.
    wanted: Sequence[str] = ()  # The plain names of columns that a header must have too.
    advice: str = "add a header, or name a column as in --column prompt=question"
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    quoting: bool = True
    header: Sequence[str] = ()  # Of a table that has none.
    skipping: bool = False  # A line with a wrong byte is then a bad row, and not the file's fault.
    keeps_blank: bool = False  # Rows of Parquet and Arrow.
    on_schema: Callable[[Any], object] = lambda _: None
    on_array: Callable[[], object] = lambda: None  # For JSON that is not a row on each line.
    notice: Callable[[str], object] = lambda _: None

    def is_met_by(self, names: Iterable[str | None]) -> bool:
        present = set(names)
        return all(present.intersection(either) for either in self._needed)

    def check_renamed(self, columns: Iterable[str], key: Callable[[str], str] = str) -> None:
        present = set(map(key, columns))
        if missing := [column for column in self.renamed if key(column) not in present]:
            raise InvalidRequestError(f"--column: the file has no column {missing[0]!r}")

    def notice_unused(self, subject: str, *used: str) -> None:
        """Of the flags about a file, those that are given, and not `used` for this kind."""
        given = {
            "--column": self.renamed,
            "--columns": self.header,
            "--encoding": self.encoding,
            "--format": self.format,
            "--no-quoting": not self.quoting,
            "--sheet": self.sheet,
        }
        for flag in (flag for flag, value in given.items() if value and flag not in used):
            self.notice(f"{flag} is ignored, since {subject}")

    @property
    def needs(self) -> str:
        return " and ".join(dict.fromkeys(either[0] for either in self._needed))

    @property
    def _needed(self) -> list[Sequence[str]]:
        return [*self.required, *([name] for name in self.wanted)]
