"""A chat as OpenAI's clients, ShareGPT or a table has it, in the one form that templates get.

That form is transformers'. No message is added or removed, so each keeps its index.
"""

import re
from collections.abc import Container
from contextlib import suppress
from typing import Any

import msgspec

from logitree_nodes.runtime.node import InputError
from logitree_nodes.text.parts import typed

Message = dict[str, Any]

REASONING = "reasoning_content", "thinking", "reasoning"
RESULTS = "tool", "ipython"
SYNONYMS = {
    "developer": "system",
    "function": "tool",
    "human": "user",
    "gpt": "assistant",
    "ipython": "tool",
    "observation": "tool",
}
"""Roles that a template gets only if it names them."""

_SPEAKERS = SYNONYMS | dict.fromkeys(["bard", "bing", "bot", "chatgpt", "model"], "assistant")
_SPEAKERS |= dict.fromkeys(["function_response", "function-response"], "tool")


class Arguments(dict[str, Any]):
    """Those that came as JSON text, which is kept for a template that takes nothing else."""

    _text: str  # The sandbox hides such a name, so it shadows no key.

    @classmethod
    def of(cls, value: object) -> object:
        if not isinstance(value, str) or not isinstance(parsed := _parsed(value or "{}"), dict):
            return value
        (arguments := cls(parsed))._text = value or "{}"
        return arguments

    @staticmethod
    def text_of(value: object) -> str | None:
        return value._text if isinstance(value, Arguments) else None


def known_words(source: str) -> set[str]:
    """Those that a template reads by itself, and so gets as they came."""
    quoted = set(re.findall(r"""['"](\w+)(?=['"])""", source)) - {"function"}  # That is also a key.
    roles = re.findall(r"""role\W{0,3}\s*==\s*['"](\w+)""", source)
    return SYNONYMS.keys() & {*quoted, *roles} | set(re.findall(r"\bfunction_call\b", source))


def standard_chat(chat: object, known: Container[str] = ()) -> dict[str, Any]:
    """The template's variables, from those or from the messages alone."""
    variables = dict(chat) if isinstance(chat, dict) else {"messages": chat}
    given = _listed(variables.get("messages"), "messages")
    variables["messages"] = [_message(x, at, known) for at, x in enumerate(given)]
    if (tools := variables.pop("tools", None)) and (tools := _listed(tools, "tools")):
        # Other chats' tools stay as they are, since a few templates have a form of their own.
        variables["tools"] = list(map(_wrapped, tools)) if is_sharegpt(given) else tools
    return variables


def is_sharegpt(messages: object) -> bool:
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, dict) and "from" in first and first.get("role") is None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's replies and Arrow's tables have them, and a template would print None."""
    return {name: value for name, value in fields.items() if value is not None}


def _message(given: Message, at: int, known: Container[str]) -> Message:
    message, name = without_nulls(given), f"messages[{at}]"
    if is_sharegpt([message]):
        message = _of_sharegpt(message, name)
    if isinstance(role := message.get("role"), str) and role not in known:
        message["role"] = SYNONYMS.get(role, role)
    if role == "function_call":
        message |= {"role": "assistant", "content": "", "tool_calls": _written(message, name)}
    calls = message.pop("tool_calls", None)
    if "function_call" not in known:
        calls = calls or message.pop("function_call", None)
    if message.get("refusal") and not message.get("content"):
        message["content"] = message["refusal"]
    if calls and (calls := _listed(calls, f"{name}.tool_calls", or_one=True)):
        message = {"content": "", **message, "tool_calls": [_call(call, name) for call in calls]}
    if own := next((x for x in REASONING if x in message), None):
        message = {"content": "", "thinking": message[own], **message}
        message["reasoning_content"] = message[own]
    return message


def _of_sharegpt(turn: Message, name: str) -> Message:
    if turn.keys().isdisjoint(["value", "content", "tool_calls"]):
        raise InputError(f"{name} has `from`, and no `value`")
    role = _SPEAKERS.get(speaker := str(turn["from"]).lower(), speaker)
    message = {"role": role, "content": turn.get("value", turn.get("content", ""))}
    if role in ("assistant", "function_call") and turn.get("weight") == 0:
        message["weight"] = 0
    kept = ("name", "tool_call_id") if role == "tool" else ("tool_calls", *REASONING)
    return message | {name: turn[name] for name in kept if turn.get(name)}


def _written(message: Message, name: str) -> object:
    """The calls of a `function_call` turn, which has them as its text."""
    if not isinstance(calls := _parsed(message.get("content")), dict | list) or not calls:
        raise InputError(
            f'{name} is a function_call: write it as {{"name": ..., "arguments": ...}}'
        )
    return calls


def _call(given: dict[str, Any], name: str) -> dict[str, Any]:
    """With its fields in one order, for a template that writes them as JSON."""
    call = _wrapped(without_nulls(given))
    if not isinstance(function := _parsed(call.get("function")), dict):
        return call
    if not (function := without_nulls(function)).get("name"):
        raise InputError(f"{name} has a call with no name")
    function = {
        "name": None,
        "arguments": function.pop("parameters", {}),
    } | function  # Llama's word.
    function["arguments"] = Arguments.of(function["arguments"])
    beside: dict[str, Any] = {"id": function.pop("id")} if "id" in function else {}
    return {"type": "function"} | beside | call | {"function": function}


def _wrapped(item: dict[str, Any]) -> dict[str, Any]:
    if "function" in item or "name" not in item:
        return item
    return {"type": "function", "function": {n: x for n, x in item.items() if n != "type"}}


def _listed(value: object, name: str, *, or_one: bool = False) -> list[dict[str, Any]]:
    """A table may hold the list as JSON text, or each of its objects."""
    value = _parsed(value)
    value = [value] if or_one and isinstance(value, dict) else value
    items = list(map(_parsed, value)) if isinstance(value, list) else value
    return typed(items, list[dict[str, Any]], name)


def _parsed(value: object) -> Any:
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            return msgspec.json.decode(value)
    return value
