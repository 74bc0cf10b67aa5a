"""A model's chat template, rendered in a sandbox with the names that transformers gives it."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from logitree_nodes.runtime.disk import reading
from logitree_nodes.runtime.node import InputError, ModelError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.tensors.rows import MAX_TEXT_BYTES
from logitree_nodes.text.authors import TRACER, Reporting, Tracer

_MOST_CHARACTERS = 2 * MAX_TEXT_BYTES


class ChatTemplate:
    """One that does not compile is refused only when it is used, since scoring does not need it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "dict": _Dict(),
            "namespace": _Namespace,
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
            "tools": None,
            "documents": None,
            **special_tokens,
        }
        self._sandbox, self._source = sandbox, source
        self._template, self.fault = None, ""
        try:
            self._template = sandbox.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            self.fault = f"this model's chat template cannot be read: {error}"

    def render(self, variables: Mapping[str, Any]) -> Steps[str]:
        if not self._template:
            raise InputError(self.fault)
        pieces, size = [], 0
        try:
            is_traced = isinstance(variables.get(TRACER), Tracer)
            for piece in (self._reporting if is_traced else self._template).generate(variables):
                if (size := size + len(piece)) > _MOST_CHARACTERS:
                    _refuse(f"it writes over {_MOST_CHARACTERS} characters")
                pieces.append(piece)
                yield
        except Exception as error:  # A template may fail in any way that Python can.
            raise InputError(f"the chat template refuses these messages: {error}"[:500]) from None
        return "".join(pieces)

    @cached_property
    def _reporting(self) -> jinja2.Template:
        tree = Reporting().visit(self._sandbox.parse(self._source))
        return self._sandbox.from_string(tree.set_environment(self._sandbox))


def read_template(path: Path) -> str:
    """The source in a file that a user names."""
    try:
        with reading(path):
            source = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8") from None
    if fault := ChatTemplate(source, {}).fault:
        raise ModelError(f"{path}: {fault}")
    if "messages" not in source or source.lstrip().startswith(('{"', "{\n")):
        raise ModelError(f"{path} must be a Jinja template that reads `messages`, and nothing else")
    return source


class _GenerationTag(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Python calls attributes such as `__html__` by itself, where the sandbox cannot see it."""

    def __init__(self, given: Any = (), /, **named: Any) -> None:
        super().__init__()
        for name, value in dict(given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """The type itself would lead to its methods that change a value."""

    def __call__(self, given: Any = (), /, **named: Any) -> dict[Any, Any]:
        return dict(given, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML, and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(cause: str) -> NoReturn:
    raise TemplateError(cause)
