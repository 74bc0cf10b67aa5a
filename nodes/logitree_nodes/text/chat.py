"""From messages to a prompt's parts.

Each part of a message goes through the template between two random marks, so it is found where
the template put it, whatever else has the same text. A second rendering, without the marks, proves
that they changed nothing.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.parts import Part, check_count, read_parts, typed

Render = Callable[[dict[str, Any]], Steps[str]]

_IDS = "\ufffc"  # Stands in for a part that has no text.


class _Message(msgspec.Struct):
    role: str
    content: str | list[Any] | dict[str, Any] | None = None  # A tool's result may be an object.


def chat_parts(chat: object, render: Render) -> Steps[list[Part]]:
    """`chat` is the messages, or the template's variables with `messages` among them.

    The prompt ends where the assistant's reply starts, or inside a last message of its own.
    """
    variables: dict[str, Any] = chat if isinstance(chat, dict) else {"messages": chat}
    if not (read := typed(variables.get("messages"), list[_Message], "messages")):
        raise InputError("messages is empty")
    marks, plain, marked = _Marks(), [], []
    for at, (message, whole) in enumerate(zip(read, variables["messages"], strict=True)):
        texts: tuple[Any, Any] = None, None
        if isinstance(message.content, dict) and message.role not in ("tool", "ipython"):
            raise InputError(f"messages[{at}].content must be a string or a list of parts")
        if isinstance(message.content, list):
            texts = marks.texts(read_parts(message.content, f"messages[{at}].content"))
        plain.append(whole if texts[0] is None else whole | {"content": texts[0]})
        marked.append(whole if texts[1] is None else whole | {"content": texts[1]})
        yield
    goes_on = read[-1].role == "assistant" and "add_generation_prompt" not in variables
    goes_on = variables.get("continue_final_message", goes_on)

    def text(messages: list[dict[str, Any]]) -> Steps[str]:
        if goes_on:
            content = f"{messages[-1].get('content') or ''}{marks.end}"
            messages = [*messages[:-1], messages[-1] | {"content": content}]
        given = {"add_generation_prompt": not goes_on, **variables, "messages": messages}
        whole = yield from render(given)
        if goes_on and marks.end not in whole:
            raise InputError("the chat template leaves out the last message, so it cannot go on")
        return whole.partition(marks.end)[0]

    if marked == plain:
        return [Part((yield from text(plain)))]
    return marks.cut((yield from text(marked)), expected=(yield from text(plain)))


class _Marked(NamedTuple):
    part: Part
    before: list[Part]  # The white space at its message's start: its own, then whole parts'.
    after: list[Part]


class _Marks:
    """Digits, since no filter of a template changes those."""

    def __init__(self) -> None:
        self._stem, self.end = (str(secrets.randbelow(10**30) + 10**30) for _ in range(2))
        self._marked: list[_Marked] = []

    def texts(self, parts: list[Part]) -> tuple[str, str]:
        """A message's content, plain and marked. Its ends stay bare, for the template to trim."""
        check_count(len(self._marked) + len(parts))
        parts = [part for part in parts if part.content]
        texts = [part.content if isinstance(part.content, str) else _IDS for part in parts]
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
