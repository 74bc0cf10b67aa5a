"""A row with `chosen` and `rejected`, in each form that preference sets are published in."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from logitree import InvalidRequestError
from logitree.core.fields import plain
from logitree_cli.jobs.commands import SIDES
from logitree_cli.jobs.readers.table import CHAT_IN_A_CELL, read_cell
from logitree_cli.jobs.requests.fields import standard
from logitree_nodes.text.dialects import is_sharegpt

_Chat = list[dict[str, Any]]
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_ASSISTANT = "\n\nAssistant:"


class Texts(NamedTuple):
    prompt: str
    answers: list[str]


class Chats(NamedTuple):
    prompt: _Chat
    answers: list[_Chat]


def is_preference(fields: Mapping[str, Any]) -> bool:
    return "choices" not in fields and not fields.keys().isdisjoint(SIDES)


def read_preference(fields: Mapping[str, Any], *, as_chat: bool) -> Texts | Chats:
    sides = [_value(fields, name) for name in SIDES]
    if None in sides:
        raise InvalidRequestError(f"{SIDES[sides.index(None)]} is missing: a preference has both")
    if isinstance(sides[0], str) != isinstance(sides[1], str):
        raise InvalidRequestError("chosen and rejected must both be texts, or both be messages")
    prompt = _value(fields, "prompt") or _value(fields, "messages")
    if not isinstance(sides[0], str):
        return _of_chats(prompt, sides)
    if not prompt and as_chat and all(map(_SPEAKER.match, sides)):
        return _of_chats(None, list(map(_dialogue, sides)))
    prompt, sides = (prompt, sides) if prompt else _of_whole_texts(*sides)
    if as_chat or not isinstance(prompt, str):
        return _of_chats(prompt, [[_message("assistant", text)] for text in sides])
    if "" in sides:
        raise InvalidRequestError(f"{SIDES[sides.index('')]} is empty, so nothing would be scored")
    return Texts(prompt, sides)


def _value(fields: Mapping[str, Any], name: str) -> Any:
    """A text, a list of messages, or None."""
    value = plain(name, fields.get(name))
    if isinstance(value, str) and CHAT_IN_A_CELL.match(value):
        try:
            value = read_cell("messages", value)
        except InvalidRequestError:
            raise InvalidRequestError(
                f"{name} starts as a list of messages, but is not one: write it as JSON"
            ) from None
    value = [value] if isinstance(value, dict) else value
    value = standard(value)["messages"] if is_sharegpt(value) else value
    is_chat = isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value)
    if not (is_chat or isinstance(value, str | None)):
        raise InvalidRequestError(f"{name} must be a text, or messages with a role and a content")
    return value


def _of_whole_texts(chosen: str, rejected: str) -> Texts:
    """The prompt ends with hh-rlhf's last shared `Assistant:`, or else with a whole word."""
    shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # Each keeps something to score.
    if _ASSISTANT in shared:
        end = shared.rindex(_ASSISTANT) + len(_ASSISTANT)
    else:
        end = len(shared[: max(map(shared.rfind, " \n")) + 1].rstrip() or shared)
    return Texts(shared[:end], [chosen[end:], rejected[end:]])


def _of_chats(prompt: str | _Chat | None, sides: list[_Chat]) -> Chats:
    """Sides that do not start with the assistant are whole, whatever `prompt` repeats of them."""
    for name, side in zip(SIDES, sides, strict=True):
        if not side or side[-1]["role"] != "assistant":
            raise InvalidRequestError(f"{name} must end with a message of the assistant")
    before = [_message("user", prompt)] if isinstance(prompt, str) else prompt or []
    if before and all(side[0]["role"] == "assistant" for side in sides):
        return Chats(before, sides)
    if before and before[-1]["role"] == "system" and sides[0][0]["role"] != "system":
        sides = [before + side for side in sides]
    pairs = enumerate(zip(sides[0][:-1], sides[1][:-1], strict=False))
    shared = next((at for at, (a, b) in pairs if a != b), min(map(len, sides)) - 1)
    return Chats(sides[0][:shared], [side[shared:] for side in sides])


def _dialogue(text: str) -> _Chat:
    _, *pieces = _SPEAKER.split(text)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in pieces[::2])
    return list(map(_message, roles, pieces[1::2]))


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
