"""`--calibrate`: a row's request again, with no content in it (Zhao et al. 2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

from logitree import InvalidRequestError
from logitree_cli.jobs.readers.rows import Row, plain_name
from logitree_cli.jobs.requests.columns import Columns
from logitree_cli.jobs.requests.templates import Templates

_BLANKS = "N/A", "[MASK]", ""  # The paper's.


class Blanks:
    def __init__(self, templates: Templates, names: Sequence[str]) -> None:
        self._field = "messages" if templates.get("messages") else "prompt"
        if not (template := templates.get(self._field)) or not template.reads:
            raise InvalidRequestError(
                "--calibrate blanks the columns in a prompt's template: pass one, as in "
                "--template 'prompt=Review: {{ body }} Sentiment:'"
            )
        self._template, self._names = template, set(map(plain_name, names)) or template.reads
        if unread := sorted(self._names - template.reads):
            raise InvalidRequestError(f"--blank: --template {self._field} reads no {unread[0]!r}")

    def of(self, row: Row, fields: Mapping[str, Any]) -> list[dict[str, Any]]:
        columns = Columns(row)
        values = {name: columns[name] for name in self._names if name in columns}
        same = {name: x for name, x in fields.items() if name not in ("key", "verify")}
        blanked = ({name: _emptied(x, blank) for name, x in values.items()} for blank in _BLANKS)
        return [same | {self._field: self._template.fill(Columns(row, x))} for x in blanked]


def _emptied(value: object, blank: str) -> Any:
    """In the same shape, so that the template can still index it, and a chat stays one."""
    if isinstance(value, list):
        return [_emptied(item, blank) for item in value]
    if isinstance(value, dict):
        return {name: x if name == "role" else _emptied(x, blank) for name, x in value.items()}
    return blank
