"""A message's content: a text, typed parts, or parts that are encoded alone."""

import re
import secrets
from collections.abc import Callable, Container
from typing import Any

import msgspec

from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.dialects import REASONING, RESULTS, Message, without_nulls
from logitree_nodes.text.parts import check_count, typed

_Render = Callable[[list[Message]], Steps[str]]

_OF_PARTS = "text", "ids", "type"
_ROLES = "system", "developer", "user", "assistant", *RESULTS


class _Shape(msgspec.Struct):
    role: str
    content: str | list[Any] | dict[str, Any] | None = None  # A tool's result may be an object.


def read_messages(given: list[Message]) -> Steps[list[Message]]:
    if not typed(given, list[_Shape], "messages"):
        raise InputError("messages is empty")
    messages = []
    for at, message in enumerate(given):
        if isinstance(message.get("content"), dict) and message["role"] not in RESULTS:
            raise InputError(f"messages[{at}].content must be a string or a list of parts")
        if is_typed(message):
            message = message | {"content": list(map(without_nulls, message["content"]))}
        messages.append(message)
        yield
    return messages


def has_spans(message: Message) -> bool:
    """Whether its content is parts to encode alone, and no typed parts or tool's records."""
    if not isinstance(content := message.get("content"), list) or is_typed(message):
        return False
    records = (isinstance(x, dict) and x.keys().isdisjoint(_OF_PARTS) for x in content)
    return not (content and message["role"] in RESULTS and all(records))


def joined_roles(messages: list[Message], render: _Render) -> Steps[frozenset[str]]:
    """The roles whose typed parts the template needs as one string.

    One that is written for strings fails on a list, leaves it out, or prints it as Python does.
    Many read lists for some roles only, so then each role is tried alone.
    """
    listed = [at for at, message in enumerate(messages) if is_typed(message)]
    if not listed:
        return frozenset()
    check_count(sum(len(messages[at]["content"]) for at in listed))
    roles = {messages[at]["role"] for at in listed}
    if len(roles) > 1 and (yield from _reads_lists(messages, listed, roles, render)):
        return frozenset()
    for role in roles.intersection(_ROLES):
        if (yield from _reads_lists(messages, listed, {role}, render)):
            roles.remove(role)
    return frozenset(roles)


def _reads_lists(
    messages: list[Message], listed: list[int], roles: set[str], render: _Render
) -> Steps[bool]:
    mark, trial, count = random_mark(), list(messages), 0
    for at in listed:
        parts = enumerate(messages[at]["content"], count)
        marked = [part | {part["type"]: f"{mark}{number:08d}"} for number, part in parts]
        is_tried = messages[at]["role"] in roles
        trial[at] = messages[at] | {"content": marked if is_tried else "text"}
        count += len(marked) * is_tried
        yield
    try:
        text = yield from render(trial)
    except InputError:
        return False
    is_printed = re.search(rf"""(text|thinking)['"]: ?['"]{mark}""", text)
    return not is_printed and len(set(re.findall(rf"{mark}\d{{8}}", text))) == count


def random_mark() -> str:
    """Digits, since no filter of a template changes those."""
    return str(secrets.randbelow(10**30) + 10**30)


def join(message: Message, at: int, roles: Container[str]) -> Message:
    if message["role"] not in roles or not is_typed(message):
        return message
    if any(part["type"] == "thinking" for part in message["content"]):
        raise InputError(
            f"messages[{at}].content has a part of type thinking, which this model's chat template "
            "does not read: send it as the message's reasoning_content"
        )
    return message | {"content": "".join(part["text"] for part in message["content"])}


def extended(message: Message, field: str, ending: str) -> Message:
    """With more text at the end of a field, under each name that the field has."""
    value: Any = message.get(field) or ""
    if field == "content" and is_typed(message):
        *parts, last = value if value[-1]["type"] == "text" else [*value, {"text": ""}]
        return message | {field: [*parts, {"type": "text", "text": last["text"] + ending}]}
    if not isinstance(value, str):
        raise InputError(f"the last message's {field[:100]} is no text, so it cannot go on")
    names = [x for x in REASONING if field in REASONING and message.get(x, "") == value]
    return message | dict.fromkeys([field, *names], value + ending)


def is_typed(message: Message) -> bool:
    """Whether its content is OpenAI's text parts alone, or those and Mistral's thinking parts."""
    if not isinstance(content := message.get("content"), list) or not content:
        return False
    check_count(len(content))
    return all(map(_is_typed_part, content))


def _is_typed_part(part: object) -> bool:
    if not isinstance(part, dict) or (kind := part.get("type")) not in ("text", "thinking"):
        return False
    others = without_nulls(part).keys() - {"type", kind, "closed"}
    return isinstance(part.get(kind), str) and not others
