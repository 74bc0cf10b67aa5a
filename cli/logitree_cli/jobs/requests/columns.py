"""A row's values, by the names that a user may have for them."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from logitree import InvalidRequestError
from logitree.core.fields import plain
from logitree_cli.jobs.readers import nested
from logitree_cli.jobs.readers.rows import Row, plain_name


class FlagError(InvalidRequestError):
    """No fault of the row at which it shows, so it is never skipped."""


class Columns(Mapping[str, Any]):
    """A name is the file's own, a field's, or the file's in another case or with `_` for spaces.

    `a.b` is the field `b` of the column `a`.
    """

    def __init__(self, row: Row, replaced: Mapping[str, Any] | None = None) -> None:
        self._row, self._replaced = row, replaced or {}

    def __getitem__(self, name: str) -> Any:
        if (key := plain_name(str(name))) in self._replaced:
            return self._replaced[key]
        for own in self._row.columns, self._row.fields:
            if name in own:
                return plain(name, own[name])
        if len(alike := self._alike(name)) == 1:
            return plain(name, self._row.columns[alike[0]])
        with suppress(LookupError):
            if inside := nested.find(str(name), self._row.columns):
                return inside.read(self._row.columns)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._row.columns)

    def __len__(self) -> int:
        return len(self._row.columns)

    def needed(self, name: str, flag: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise InvalidRequestError(f"{flag}: {self.lacks(name)}") from None

    def lacks(self, name: str) -> str:
        if alike := self._alike(name):
            return f"{name!r} may be any of the columns {alike}: rename one"
        (short := reprlib.Repr()).maxlist = 30
        return f"the row has no column {name!r}, only {short.repr(list(self))}"

    def _alike(self, name: str) -> list[str]:
        return [x for x in self._row.columns if plain_name(x) == plain_name(str(name))]
