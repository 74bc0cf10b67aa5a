"""`--group-by`"""

import re
from unicodedata import normalize

import msgspec

from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers.rows import Row
from logitree_cli.jobs.requests.columns import Columns, FlagError

_MOST = 1000  # The sums of each are stored after every batch.


class Groups:
    def __init__(self, column: str | None, notice: Notices) -> None:
        self._column, self._notice = column, notice
        self._met, self._by_letters = set[str](), dict[str, str]()

    def of(self, row: Row) -> str | None:
        if self._column is None:
            return None
        value = Columns(row).needed(self._column, "--group-by")
        self._met.add(group := normalize("NFC", as_text(value)).strip())
        letters = re.sub(r"[\s._]", "", normalize("NFKC", group).casefold())
        if letters.isalpha() and (first := self._by_letters.setdefault(letters, group)) != group:
            self._notice(f"--group-by: {first[:60]!r} and {group[:60]!r} are two groups")
        if len(self._met) > _MOST:
            raise FlagError(
                f"--group-by: {self._column} has over {_MOST} values: pick a column with fewer"
            )
        return group


def as_text(value: object) -> str:
    """As a cell would have it."""
    written = msgspec.to_builtins(value)
    if isinstance(written, str | None):
        return written or ""
    return msgspec.json.encode(written).decode()
