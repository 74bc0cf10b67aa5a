"""A row's fields, once the templates and the flags have had their say."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from logitree import InvalidRequestError
from logitree.core.dialects import with_messages
from logitree.core.fields import plain
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers import choices
from logitree_cli.jobs.readers.rows import Row
from logitree_cli.jobs.requests.columns import Columns, FlagError
from logitree_cli.jobs.requests.templates import Templates
from logitree_nodes import InputError
from logitree_nodes.text.dialects import is_sharegpt, standard_chat

_IN_BRACES = re.compile(r"\{\s*(\w[\w -]*?)\s*\}")


class Filled(NamedTuple):
    fields: dict[str, Any]
    columns: dict[str, Any]  # The user's own, and what flags gave.
    data: dict[str, Any]  # Those of the user's that have the name of a setting, and are not it.


class Filler:
    """A flag sets its field where the row has none, or has one only for a template to read.

    `unclaimed` has the default of each setting that no `--column` gives. A column with such a
    name is data if a flag or a template gives the setting, and otherwise the user is asked.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        unsaid: Mapping[str, Any],
        unclaimed: Mapping[str, Any],
        templates: Templates,
        notice: Notices,
    ) -> None:
        self._given, self._templates, self._notice = dict(given), templates, notice
        self._unused = set(given)
        self._given |= {name: x for name, x in unsaid.items() if name not in given}
        read = {"choices" if choices.place_of(name) else name for name in templates.reads}
        self._switches = [name for name, x in given.items() if x is True]
        self._data = unclaimed.keys() & {*given, *templates.fields}
        self._doubtful = {name: x for name, x in unclaimed.items() if name not in self._data}
        self._forced = (read | self._data).intersection(given) - templates.fields
        texts = ((name, x) for name, x in given.items() if isinstance(x, str))
        self._braces = [(name, x) for name, text in texts for x in _IN_BRACES.findall(text)]

    def fill(self, row: Row) -> Filled:
        own = _as_published(self._templates.applied(row))
        for name in self._doubtful.keys() & own.keys():
            self._check_setting(name, plain(name, own[name]))
        data = {name: row.fields[name] for name in sorted(self._data) if name in row.fields}
        for name in self._forced.intersection(data):
            self._notice(
                f"The column {name} is copied as data, since {_flag(name)} is given. To use it "
                f"where it has a value, pass --column {name}={name}"
            )
        if aside := [name for name in self._switches if _is_data(own, name)]:
            own = {f"input_{name}" if name in aside else name: x for name, x in own.items()}
        flags = {n: x for n, x in self._given.items() if n in self._forced or _lacks(own, n)}
        if "prompt" in flags and not _lacks(own, "messages"):
            del flags["prompt"]
        self._unused -= flags.keys()
        for name, column in self._braces:
            if name in flags and column in Columns(row):
                self._notice(
                    f"Warning: --{name} is scored as it is, braces and all. To fill in the "
                    f"column, pass --template '{name}=... {{{{ {column} }}}} ...'"
                )
        shown = {n: x for n, x in flags.items() if x is not True and _lacks(row.columns, n)}
        return Filled(own | flags, row.columns | shown, data)

    def _check_setting(self, name: str, value: object) -> None:
        if value not in (None, [], default := self._doubtful[name]):
            usual = f"--template {name}=" if default in (None, ()) else f"{_flag(name)} {default}"
            raise FlagError(
                f"the column {name} has the name of an option, and the value "
                f"{reprlib.repr(value)}. To use it as that option, pass --column {name}={name}. "
                f"If it is only data, pass {usual}"
            )

    def notice_unused(self) -> None:
        for name in sorted(self._unused):
            why = (
                "--template sets it" if name in self._templates.fields else "every row has its own"
            )
            self._notice(f"{_flag(name)} is ignored, since {why}")


def standard(chat: object) -> dict[str, Any]:
    try:
        return standard_chat(chat)
    except InputError as error:
        raise InvalidRequestError(str(error)) from None


def as_chat(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With the prompt as a user's message. A row that is a chat already stays as it is."""
    if (prompt := plain("prompt", fields.get("prompt"))) is None or not _lacks(fields, "messages"):
        return dict(fields)
    rest = {name: x for name, x in fields.items() if name != "prompt"}
    return rest | {"messages": [{"role": "user", "content": prompt}]}


def _as_published(fields: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT has other words for a message, and UltraChat repeats its first as `prompt`."""
    messages = plain("messages", fields.get("messages"))
    if not (isinstance(messages, list) and all(isinstance(x, dict) for x in messages)):
        return fields
    if is_sharegpt(messages):
        fields = dict(with_messages(fields))
        fields |= standard({x: plain(x, fields[x]) for x in ("messages", "tools") if x in fields})
        messages = fields["messages"]
    asked = next((x.get("content") for x in messages if x.get("role") == "user"), None)
    if (
        isinstance(asked, str)
        and str(plain("prompt", fields.get("prompt"))).strip() == asked.strip()
    ):
        return {name: x for name, x in fields.items() if name != "prompt"}
    return fields


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_data(fields: Mapping[str, Any], name: str) -> bool:
    """A data set's own column with the name of a switch, such as a count of `words`."""
    return not isinstance(plain(name, fields.get(name)), bool | None)


def _lacks(fields: Mapping[str, Any], name: str) -> bool:
    """An empty cell is no value, but JSON's empty string is one."""
    is_empty = isinstance(value := fields.get(name), str | choices.Columns) and not value
    return is_empty or plain(name, value) is None
