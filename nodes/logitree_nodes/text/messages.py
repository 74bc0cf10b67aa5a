"""A chat's messages, in the form in which transformers gives them to a template."""

import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.parts import check_count, typed

Message = dict[str, Any]
_Render = Callable[[list[Message]], Steps[str]]

_REASONING = "reasoning_content", "thinking", "reasoning"
_OF_PARTS = "text", "ids", "type"
RESULTS = "tool", "ipython"
_ROLES = "system", "developer", "user", "assistant", *RESULTS


class _Shape(msgspec.Struct):
    role: str
    content: str | list[Any] | dict[str, Any] | None = None  # A tool's result may be an object.


def read_messages(value: object) -> Steps[list[Message]]:
    if not typed(value, list[_Shape], "messages"):
        raise InputError("messages is empty")
    messages = []
    for at, given in enumerate(typed(value, list[Message], "messages")):
        message = _without_nulls(given)
        if isinstance(message.get("content"), dict) and message["role"] not in RESULTS:
            raise InputError(f"messages[{at}].content must be a string or a list of parts")
        if name := next((name for name in _REASONING if name in message), None):
            message = {"thinking": message[name], **message, "reasoning_content": message[name]}
        if _is_typed(message):
            message["content"] = list(map(_without_nulls, message["content"]))
        messages.append(message)
        yield
    return messages


def has_spans(message: Message) -> bool:
    """Whether its content is parts to encode alone, and no typed parts or tool's records."""
    if not isinstance(content := message.get("content"), list) or _is_typed(message):
        return False
    records = (isinstance(x, dict) and x.keys().isdisjoint(_OF_PARTS) for x in content)
    return not (content and message["role"] in RESULTS and all(records))


def joined_roles(messages: list[Message], render: _Render) -> Steps[set[str]]:
    """The roles whose typed parts the template needs as one string.

    One that is written for strings fails on a list, leaves it out, or prints it as Python does.
    Many read lists for some roles only, so each role is tried alone.
    """
    listed = {at for at, message in enumerate(messages) if _is_typed(message)}
    check_count(sum(len(messages[at]["content"]) for at in listed))
    roles = {messages[at]["role"] for at in listed}
    for role in roles.intersection(_ROLES):
        if (yield from _reads_lists(messages, listed, role, render)):
            roles.remove(role)
    return roles


def _reads_lists(
    messages: list[Message], listed: set[int], role: str, render: _Render
) -> Steps[bool]:
    mark, trial, count = random_mark(), list(messages), 0
    for at in listed:
        parts = enumerate(messages[at]["content"], count)
        marked = [part | {part["type"]: f"{mark}{number:08d}"} for number, part in parts]
        is_tried = messages[at]["role"] == role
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


def join(message: Message, at: int, roles: set[str]) -> Message:
    if message["role"] not in roles or not _is_typed(message):
        return message
    if any(part["type"] == "thinking" for part in message["content"]):
        raise InputError(
            f"messages[{at}].content has a part of type thinking, which this model's chat template "
            "does not read: send it as the message's reasoning_content"
        )
    return message | {"content": "".join(part["text"] for part in message["content"])}


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI writes a call's arguments as JSON text, on which many templates fail."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": [*map(_parsed, calls)]}


def _parsed(call: Any) -> Any:
    try:
        arguments = msgspec.json.decode(call["function"]["arguments"] or "{}", type=dict)
    except (LookupError, TypeError, msgspec.DecodeError, RecursionError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def extended(message: Message, field: str, ending: str) -> Message:
    """With more text at the end of a field, under each name that the field has."""
    value = message.get(field, "")
    if field == "content" and _is_typed(message):
        *parts, last = value if value[-1]["type"] == "text" else [*value, {"text": ""}]
        return message | {field: [*parts, {"type": "text", "text": last["text"] + ending}]}
    if not isinstance(value, str):
        raise InputError(f"the last message's {field[:100]} is no text, so it cannot go on")
    names = [x for x in _REASONING if field in _REASONING and message.get(x, "") == value]
    return message | dict.fromkeys([field, *names], value + ending)


def _is_typed(message: Message) -> bool:
    """Whether its content is OpenAI's text parts alone, or those and Mistral's thinking parts."""
    if not isinstance(content := message.get("content"), list) or not content:
        return False
    check_count(len(content))
    return all(map(_is_typed_part, content))


def _is_typed_part(part: object) -> bool:
    if not isinstance(part, dict) or (kind := part.get("type")) not in ("text", "thinking"):
        return False
    others = _without_nulls(part).keys() - {"type", kind, "closed"}
    return isinstance(part.get(kind), str) and not others


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's replies and Arrow's tables have them, and a template would print None."""
    return {name: value for name, value in fields.items() if value is not None}
