"""The fields in which TRL, ShareGPT and OpenAI's files keep a chat, as a request's own.

A field counts as one of theirs only where the request would otherwise be incomplete. What is inside
the messages is for the nodes to read, so that tensors get the same.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from logitree.core.fields import plain

Fields = Mapping[str, Any]

OTHER_NAMES = {"conversations": "messages", "completion": "continuation"}
_NULL = Raw(b"null")


def with_messages(given: Fields) -> Fields:
    if _lacks(given, "messages"):
        if is_chat(prompt := _listed(given, "prompt")):
            given = _without(given, "prompt") | {"messages": prompt}
        elif not _lacks(given, "conversations") and _lacks(given, "prompt"):
            given = _without(given, "conversations") | {"messages": given["conversations"]}
        else:
            return given
    if "functions" in given and _lacks(given, "tools") and (own := _listed(given, "functions")):
        tools = [{"type": "function", "function": function} for function in own]
        is_tools = all(isinstance(x, Mapping) and "parameters" in x for x in own)
        given = _without(given, "functions") | {"tools": tools} if is_tools else given
    if isinstance(system := plain("system", given.get("system")), str) and system:
        turns = _listed(given, "messages")
        if is_chat(turns) and turns[0].get("from", "system") != "system":
            first = {"from": "system", "value": system}
            given = _without(given, "system") | {"messages": [first, *turns]}
    return given


def with_completion(given: Fields) -> Fields:
    """Only the completion is scored, though the prompt may have turns of the assistant too."""
    if _lacks(given, "completion") or _lacks(given, "prompt") or not _lacks(given, "continuation"):
        return given
    if not is_chat(replies := _listed(given, "completion")):
        return _without(given, "completion") | {"continuation": given["completion"]}
    if not is_chat(prompt := plain("prompt", given["prompt"])):
        prompt = [{"role": "user", "content": prompt}]
    read = [{**x, "weight": 0} if x.get("role") in ("assistant", None) else x for x in prompt]
    return _without(given, "completion") | {"prompt": [*read, *replies]}


def is_chat(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(x, Mapping) and ("role" in x or "from" in x) for x in value)


def _listed(given: Fields, name: str) -> list[Any]:
    """Or an empty list for anything else. A text that is still raw is not decoded to find out."""
    if isinstance(value := given.get(name), Raw) and bytes(memoryview(value)[:1]) != b"[":
        return []
    return list(own) if isinstance(own := plain(name, value), list | tuple) else []


def _lacks(given: Fields, name: str) -> bool:
    return (value := given.get(name)) is None or (isinstance(value, Raw) and value == _NULL)


def _without(given: Fields, name: str) -> dict[str, Any]:
    return {own: value for own, value in given.items() if own != name}
