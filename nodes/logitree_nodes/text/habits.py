"""The form in which a template takes a chat, and the proof that it drops none of it.

Every message, call and tool is given a mark, and the chat is rendered in one form after another
until all the marks come out.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.dialects import Arguments, Message
from logitree_nodes.text.messages import is_typed, join, joined_roles, random_mark

Render = Callable[[dict[str, Any]], Steps[str]]


class Habits(NamedTuple):
    wants_parts: bool = False  # A string too as a typed part, as vision models' templates do.
    wants_text: bool = False  # A call's arguments as JSON text.
    wants_null: bool = False  # In place of an empty content beside calls.
    joined: frozenset[str] = frozenset()  # The roles whose typed parts it needs as one string.

    def applied(self, messages: list[Message]) -> list[Message]:
        if not any(self):
            return messages
        return [join(self._adapted(x), at, self.joined) for at, x in enumerate(messages)]

    def _adapted(self, message: Message) -> Message:
        content, calls = message.get("content"), message.get("tool_calls")
        if self.wants_text and calls:
            message = message | {"tool_calls": list(map(_with_text, calls))}
        if self.wants_null and calls and not content:
            return message | {"content": None}
        if self.wants_parts and isinstance(content, str):
            return message | {"content": [{"type": "text", "text": content}]}
        return message


def find_habits(
    messages: list[Message], variables: dict[str, Any], render: Render
) -> Steps[Habits]:
    marks, tried = _Marks(), list[tuple[list[str], int, Habits]]()
    marked = yield from marks.messages(messages)
    variables = variables | marks.tools(variables.get("tools"))

    def rendered(own: list[Message]) -> Steps[str]:
        return render(variables | {"messages": own})

    usual = None
    for habits in _candidates(messages):
        if joined := (yield from joined_roles(habits.applied(marked), rendered)):
            habits = habits._replace(joined=joined)
        usual, own = usual or habits, habits.applied(marked)
        with suppress(InputError):
            lost, spoilt = marks.read((yield from rendered(own)))
            if not (lost or spoilt):
                return habits
            tried.append((lost, spoilt, habits))
    if not tried:  # The chat without its marks gives the better message.
        return usual or Habits()
    lost, _, habits = min(tried, key=lambda x: (len(x[0]), x[1]))
    if lost:
        raise InputError(
            f"the chat template leaves out {lost[0]}, so the model would never see it: "
            "remove it, or give the model a template that writes it, with --chat-template"
        )
    return habits


def _candidates(messages: list[Message]) -> Iterator[Habits]:
    """Those that change less come first."""
    calls = (False, True) if any("tool_calls" in x for x in messages) else (False,)
    for wants_parts, wants_null, wants_text in product((False, True), calls, calls):
        yield Habits(wants_parts, wants_text, wants_null)


def _with_text(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(own := _function(call).get("arguments"), dict):
        return call
    text = Arguments.text_of(own) or json.dumps(own, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _function(item: dict[str, Any]) -> dict[str, Any]:
    return own if isinstance(own := item.get("function"), dict) else {}


class _Marks:
    def __init__(self) -> None:
        self._stem, self._count = random_mark(), 0
        self._needed: dict[str, str] = {}  # What each stands for.

    def messages(self, messages: list[Message]) -> Steps[list[Message]]:
        """Templates drop earlier reasoning, and a content beside calls, as in training."""
        marked = []
        for at, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                names = (f"messages[{at}].tool_calls[{n}]" for n in range(len(calls)))
                message = message | {"tool_calls": list(map(self._call, calls, names))}
            elif (content := self._content(message, mark := self._new())) != message.get("content"):
                message = message | {"content": content}
                self._needed[mark] = f"messages[{at}], of the role {message['role'][:40]!r}"
            marked.append(message)
            yield
        return marked

    def tools(self, tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        marked = [self._named(tool, f"tools[{at}]") for at, tool in enumerate(tools or ())]
        return {"tools": marked} if marked else {}

    def read(self, text: str) -> tuple[list[str], int]:
        """What is missing, and how many calls have their arguments as Python prints them."""
        found = {self._stem + x[:8]: x.startswith("': '", 8) for x in text.split(self._stem)[1:]}
        return [x for mark, x in self._needed.items() if mark not in found], sum(found.values())

    def _content(self, message: Message, mark: str) -> Any:
        if not is_typed(message):
            return _with_mark(message.get("content"), mark)
        parts = message["content"]
        return [x | {"text": _with_mark(x["text"], mark)} if "text" in x else x for x in parts]

    def _call(self, call: dict[str, Any], name: str) -> dict[str, Any]:
        """By its arguments, since some templates write its id in place of its name."""
        if not isinstance(arguments := (function := _function(call)).get("arguments"), dict):
            return self._named(call, name)
        self._needed[mark := self._new()] = name
        return call | {"function": function | {"arguments": arguments | {mark: "a"}}}

    def _named(self, item: dict[str, Any], name: str) -> dict[str, Any]:
        """A tool or a call keeps its name under the key of its type, or at the top."""
        if not item:
            return item
        self._needed[mark := self._new()] = name
        key = next((x for x in ("function", "custom") if isinstance(item.get(x), dict)), None)
        marked = (owner := item[key] if key else item) | {"name": f"{owner.get('name', '')}{mark}"}
        return item | {key: marked} if key else marked

    def _new(self) -> str:
        self._count += 1
        return f"{self._stem}{self._count:08d}"


def _with_mark(value: Any, mark: str) -> Any:
    """In each text and number of a content, which for a tool may be any data."""
    if isinstance(value, dict):
        return {name: x if name == "type" else _with_mark(x, mark) for name, x in value.items()}
    if isinstance(value, list):
        return [_with_mark(item, mark) for item in value]
    if isinstance(value, str):
        return value + mark if value.strip() else value
    return value if value is None else int(mark)
