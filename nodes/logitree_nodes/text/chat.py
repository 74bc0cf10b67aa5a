"""From messages to a prompt's parts.

Each part of a message goes through the template between two random marks, so it is found where
the template put it, whatever else has the same text. A second rendering, without the marks, proves
that they changed nothing.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from logitree_nodes.node import InputError
from logitree_nodes.text.parts import Part, read_parts, typed

Render = Callable[[dict[str, Any]], str]

_IDS = "\ufffc"  # Stands in for a part that has no text.


class _Message(msgspec.Struct):
    role: str
    content: str | list[Any] | None = None


def chat_parts(chat: object, render: Render) -> list[Part]:
    """`chat` is the messages, or the template's variables with `messages` among them.

    The prompt ends where the assistant's reply starts, or inside a last message of its own.
    """
    variables: dict[str, Any] = chat if isinstance(chat, dict) else {"messages": chat}
    if not (read := typed(variables.get("messages"), list[_Message], "messages")):
        raise InputError("messages is empty")
    marks, plain, marked = _Marks(), [], []
    for at, (message, whole) in enumerate(zip(read, variables["messages"], strict=True)):
        texts = message.content, message.content
        if isinstance(message.content, list):
            texts = marks.texts(read_parts(message.content, f"messages[{at}].content"))
        plain.append(whole if texts[0] is None else whole | {"content": texts[0]})
        marked.append(whole if texts[1] is None else whole | {"content": texts[1]})
    goes_on = read[-1].role == "assistant" and "add_generation_prompt" not in variables

    def text(messages: list[dict[str, Any]]) -> str:
        if goes_on:
            content = (messages[-1].get("content") or "") + marks.end
            messages = [*messages[:-1], messages[-1] | {"content": content}]
        whole = render({"add_generation_prompt": not goes_on, **variables, "messages": messages})
        if goes_on and marks.end not in whole:
            raise InputError("the chat template leaves out the last message, so it cannot go on")
        return whole.partition(marks.end)[0]

    if marked == plain:
        return [Part(text(plain))]
    return marks.cut(text(marked), expected=text(plain))


class _Marks:
    """Digits, since no filter of a template changes those."""

    def __init__(self) -> None:
        self._stem, self.end = (str(secrets.randbelow(10**30) + 10**30) for _ in range(2))
        self._parts: list[tuple[Part, str, str]] = []  # With the white space outside its marks.

    def texts(self, parts: list[Part]) -> tuple[str, str]:
        """A message's content, plain and marked. Its ends stay bare, for the template to trim."""
        parts, plain, marked = [part for part in parts if part.content], "", ""
        for at, part in enumerate(parts):
            text = core = part.content if isinstance(part.content, str) else _IDS
            core = core.lstrip() or core if at == 0 else core
            before = text[: len(text) - len(core)]
            core = core.rstrip() or core if at == len(parts) - 1 else core
            after, mark = text[len(before + core) :], f"{self._stem}{len(self._parts):08d}"
            plain, marked = plain + text, f"{marked}{before}{mark}0{core}{mark}1{after}"
            self._parts.append((part, before, after))
        return plain, marked

    def cut(self, marked: str, expected: str) -> list[Part]:
        pieces = re.split(rf"{self._stem}(\d{{8}})0(.*?){self._stem}\1[1]", marked, flags=re.DOTALL)
        around, indices, insides = pieces[::3], pieces[1::3], pieces[2::3]
        if "".join(piece for at, piece in enumerate(pieces) if at % 3 != 1) != expected:
            raise InputError(
                "the chat template rewrites a message across its parts: send it as one string"
            )
        parts = []
        for at, (index, text) in enumerate(zip(indices, insides, strict=True)):
            part, before, after = self._parts[int(index)]
            if around[at].endswith(before):
                around[at], text = around[at].removesuffix(before), before + text
            if around[at + 1].startswith(after):
                around[at + 1], text = around[at + 1].removeprefix(after), text + after
            own = part._replace(content=text) if isinstance(part.content, str) else part
            parts += [Part(around[at]), own]
        return [*parts, Part(around[-1])]
