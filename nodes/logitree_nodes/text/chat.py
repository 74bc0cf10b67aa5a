"""From messages to a prompt's parts.

Each part of a message goes through the template between two random marks, so it is found where
the template put it, whatever else has the same text. A second rendering, without the marks, proves
that they changed nothing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.dialects import Message
from logitree_nodes.text.habits import Habits, Render, find_habits
from logitree_nodes.text.messages import extended, has_spans, random_mark, read_messages
from logitree_nodes.text.parts import Part, check_count, read_parts

IDS = "\ufffc"  # Stands in for a part that has no text.


def chat_parts(chat: dict[str, Any], render: Render) -> Steps[list[Part]]:
    """`chat` is the template's variables, with `messages` among them.

    The prompt ends where the assistant's reply starts, or inside a last message of its own.
    """
    return (yield from (yield from Chat.read(chat, render)).parts(render))


@dataclass
class Chat:
    variables: dict[str, Any]
    messages: list[Message]  # As the template takes them.
    habits: Habits
    _marked: list[Message]
    _marks: "_Marks"
    _field: str  # Of the last message, if the text ends there.

    @staticmethod
    def read(chat: dict[str, Any], render: Render, **defaults: Any) -> Steps["Chat"]:
        variables = defaults | chat
        plain = yield from read_messages(variables["messages"])
        marks, marked, field = _Marks(), list(plain), _open_field(plain[-1], variables)
        for at, message in enumerate(plain):
            if has_spans(message):
                texts = marks.texts(read_parts(message["content"], f"messages[{at}].content"))
                plain[at], marked[at] = (message | {"content": text} for text in texts)
            yield
        variables = {"add_generation_prompt": not field, **variables}
        habits = yield from find_habits(plain, variables, render)
        return Chat(variables, habits.applied(plain), habits, habits.applied(marked), marks, field)

    def text(self, render: Render) -> Steps[str]:
        return self._text(render, self.messages)

    def parts(self, render: Render) -> Steps[list[Part]]:
        text = yield from self.text(render)
        if self._marked == self.messages:
            return [Part(text)]
        return self._marks.cut((yield from self._text(render, self._marked)), expected=text)

    def _text(self, render: Render, messages: list[Message]) -> Steps[str]:
        if field := self._field:
            messages = [*messages[:-1], extended(messages[-1], field, self._marks.end)]
        whole = yield from render(self.variables | {"messages": messages})
        before, end, _ = whole.partition(self._marks.end)
        if field and not end:
            raise InputError(
                f"the chat template leaves out the last message's {field[:100]}, so it cannot go on"
            )
        return before


def _open_field(last: Message, variables: dict[str, Any]) -> str:
    """The field of the last message in which the prompt ends, if it does."""
    if (asked := variables.get("continue_final_message")) is not None:
        return asked if isinstance(asked, str) else "content" * bool(asked)
    if last["role"] != "assistant" or "add_generation_prompt" in variables:
        return ""
    if last.get("tool_calls"):
        raise InputError(
            "the last message has tool_calls, which a prompt that ends in its content would lose: "
            "add the tools' results, or set add_generation_prompt in chat_template_kwargs"
        )
    return "content"


class _Marked(NamedTuple):
    part: Part
    before: list[Part]  # The white space at its message's start: its own, then whole parts'.
    after: list[Part]


class _Marks:
    def __init__(self) -> None:
        self._stem, self.end = random_mark(), random_mark()
        self._marked: list[_Marked] = []

    def texts(self, parts: list[Part]) -> tuple[str, str]:
        """A message's content, plain and marked. Its ends stay bare, for the template to trim."""
        check_count(len(self._marked) + len(parts))
        parts = [part for part in parts if part.content]
        texts = [part.content if isinstance(part.content, str) else IDS for part in parts]
        marked, solid = list(texts), [at for at, text in enumerate(texts) if text.strip()]
        for at in range(solid[0], solid[-1] + 1) if solid else ():
            head, core, tail, before, after = "", texts[at], "", [], []
            if at == solid[0]:
                head, core = core[: -len(core.lstrip())], core.lstrip()
                before = [Part(head), *reversed(parts[:at])]
            if at == solid[-1]:
                core, tail = core.rstrip(), core[len(core.rstrip()) :]
                after = [Part(tail), *parts[at + 1 :]]
            mark = f"{self._stem}{len(self._marked):08d}"
            marked[at] = f"{head}{mark}0{core}{mark}1{tail}"
            self._marked.append(_Marked(parts[at], before, after))
        return "".join(texts), "".join(marked)

    def cut(self, marked: str, expected: str) -> list[Part]:
        pieces = re.split(rf"{self._stem}(\d{{8}})0(.*?){self._stem}\1[1]", marked, flags=re.DOTALL)
        around, indices, insides = pieces[::3], pieces[1::3], pieces[2::3]
        if "".join(piece for at, piece in enumerate(pieces) if at % 3 != 1) != expected:
            raise InputError(
                "the chat template rewrites a message across its parts: send it as one string"
            )
        parts = []
        for at, (index, text) in enumerate(zip(indices, insides, strict=True)):
            part, before, after = self._marked[int(index)]
            around[at], head, before = _kept(around[at], before, str.removesuffix)
            around[at + 1], tail, after = _kept(around[at + 1], after, str.removeprefix)
            if isinstance(part.content, str):
                part = part._replace(content=head + text + tail)
            parts += [Part(around[at]), *reversed(before), part, *after]
        return [*parts, Part(around[-1])]


def _kept(
    beside: str, spaces: list[Part], remove: Callable[[str, str], str]
) -> tuple[str, str, list[Part]]:
    """Takes back the white space that the template kept: the part's own, and whole parts."""
    kept = []
    for space in spaces:
        if len(rest := remove(beside, str(space.content))) + len(space.content) != len(beside):
            break
        beside = rest
        kept.append(space)
    return beside, str(kept[0].content) if kept else "", kept[1:]
