"""`--group-by`"""

import msgspec

from logitree import InvalidRequestError
from logitree.files.rows import Row
from logitree_cli.rows.inputs.columns import Columns

_MOST = 1000  # The sums of each are stored after every batch.


class Groups:
    def __init__(self, column: str | None) -> None:
        self._column, self._met = column, set[str]()

    def of(self, row: Row) -> str | None:
        if self._column is None:
            return None
        self._met.add(group := as_text(Columns(row).needed(self._column, "--group-by")))
        if len(self._met) > _MOST:
            raise InvalidRequestError(
                f"--group-by: {self._column} has over {_MOST} values: pick a column with fewer"
            )
        return group


def as_text(value: object) -> str:
    """As a cell would have it."""
    written = msgspec.to_builtins(value)
    if isinstance(written, str | None):
        return written or ""
    return msgspec.json.encode(written).decode()
