"""`--template`: fields that are made of a row's columns."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from datetime import date, time, timedelta
from functools import wraps
from numbers import Number
from typing import Any
from uuid import UUID

import msgspec
from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from logitree import InvalidRequestError
from logitree.integrations.padding import unpadded
from logitree_cli.jobs.commands import Command
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers import choices
from logitree_cli.jobs.readers.rows import Row, plain_name
from logitree_cli.jobs.readers.table import read_cell
from logitree_cli.jobs.requests.columns import Columns

_REPLACES = {"prompt": "messages", "messages": "prompt"}
_GUARDS = "default", "d", "defined", "undefined"
_SCALARS = str, Number, date, time, timedelta, UUID, Undefined


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_shown)
        self.filters = {name: _eager(own) for name, own in self.filters.items()} | {"shown": _shown}
        self.policies["json.dumps_function"] = lambda x, **how: json.dumps(unpadded(x), **how)

    def getattr(self, owner: Any, name: str) -> Any:
        """A column called `items` or `values` comes before the method."""
        is_key = isinstance(owner, Mapping) and name in owner
        return owner[name] if is_key else super().getattr(owner, name)


class FieldTemplate:
    def __init__(self, field: str, source: str, notice: Notices) -> None:
        self._field, self._flag = field, f"--template {field}"
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            self._names = meta.find_undeclared_variables(tree)
            self._template = sandbox.from_string(_shown_when_joined(sandbox.parse(source)))
        except TemplateSyntaxError as error:
            raise InvalidRequestError(f"{self._flag}, line {error.lineno}: {error}") from None
        # Such as `range`, which Jinja defines, and a row may too.
        self._builtins = {x.name for x in tree.find_all(nodes.Name)} & sandbox.globals.keys()
        of_row = _asked_of_row(tree) if "row" in self._names else set()
        self.reads = set(map(plain_name, self._names - {"row"} | of_row))
        guards = (x for x in tree.find_all((nodes.Filter, nodes.Test)) if x.name in _GUARDS)
        self.needs = self.reads - {plain_name(_name_of(guard.node)) for guard in guards}
        literal = "".join(text.data for text in tree.find_all(nodes.TemplateData))
        if "\\n" in literal and not literal.lstrip().startswith(("[", "{")):
            notice(
                f"{self._flag} has \\n, which is scored as two characters. For a line break, type "
                'one, or write {{ "\\n" }}'
            )

    def fill(self, columns: Columns) -> Any:
        names = {name: columns[name] for name in self._names | self._builtins if name in columns}
        try:
            text = self._template.render({"row": columns} | names)
        except Exception as error:  # A template may fail in any way that Python can.
            lacking = sorted(name for name in self.needs if name not in columns)
            cause = columns.lacks(lacking[0]) if lacking else str(error)[:300]
            raise InvalidRequestError(f"{self._flag}: {cause}") from None
        return read_cell(self._field, text)


class Templates:
    """Each reads the row as the file has it, so their order does not matter."""

    def __init__(self, given: Sequence[tuple[str, str]], command: Command, notice: Notices) -> None:
        self._own: dict[str, FieldTemplate] = {}
        for field, source in given:
            if not (command.takes(field) or (command.takes("choices") and choices.place_of(field))):
                raise InvalidRequestError(
                    f"--template: {field!r} is none of {', '.join(sorted(command.known))}"
                )
            if field in self._own:
                notice(f"--template {field} is given more than once, and only the last is used")
            self._own[field] = FieldTemplate(field, source, notice)
        self.fields = {"choices" if choices.place_of(name) else name for name in self._own}
        self.reads = {name for own in self._own.values() for name in own.reads}
        self.needs = sorted({name for own in self._own.values() for name in own.needs})
        self._replaced = self.fields | {_REPLACES[x] for x in self.fields & _REPLACES.keys()}

    def get(self, field: str) -> FieldTemplate | None:
        return self._own.get(field)

    def applied(self, row: Row) -> dict[str, Any]:
        """The row's fields, with those of the templates in place of its own."""
        if not self._own:
            return row.fields
        columns = Columns(row)
        made = {field: template.fill(columns) for field, template in self._own.items()}
        kept = {name: x for name, x in row.fields.items() if name not in self._replaced}
        return kept | choices.gathered(made)


def _asked_of_row(tree: nodes.Template) -> set[str]:
    """The names in `row["Review text"]` and `row.body`."""
    called = [call.node for call in tree.find_all(nodes.Call)]
    lookups = (x for x in tree.find_all((nodes.Getitem, nodes.Getattr)) if x not in called)
    return {_name_of(x) for x in lookups} - {""}


def _name_of(node: nodes.Node | None) -> str:
    """Of the column that an expression is, if it is one."""
    match node:
        case nodes.Name(name=name) | nodes.Getattr(node=nodes.Name(name="row"), attr=name):
            return name
        case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(name))):
            return name
    return ""


def _eager(own: Callable[..., Any]) -> Callable[..., Any]:
    """A filter such as `map` gives a list, where Jinja's gives a generator."""

    @wraps(own)
    def listed(*arguments: Any, **named: Any) -> Any:
        return list(x) if isinstance(x := own(*arguments, **named), Iterator) else x

    return listed


def _shown_when_joined(tree: nodes.Template) -> nodes.Template:
    """`~` would write a value as Python does."""
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = [nodes.Filter(x, "shown", [], [], None, None) for x in joined.nodes]
    return tree.set_lineno(1)  # type: ignore[return-value]


def _shown(value: Any) -> Any:
    """A null is an empty cell, and a list is JSON, so that it can be `choices` or `messages`."""
    if value is None or isinstance(value, _SCALARS):
        return "" if value is None else value
    return msgspec.json.encode(_encoded(unpadded(value)), enc_hook=_encoded).decode()


def _encoded(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return str(value)  # Which raises for a name that is undefined.
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | range | MappingView) and isinstance(value, Iterable):
        return list(value)
    name = getattr(value, "__name__", "a value")
    raise TypeError(f"{name} is {type(value).__name__}, and not a column of text")
