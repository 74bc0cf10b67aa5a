"""The assistant's turns in a chat's text: what the model would have written by itself."""

import re
from os.path import commonprefix
from typing import Any

from logitree_nodes.runtime.node import InputError
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.authors import Stretch, Tracer
from logitree_nodes.text.chat import IDS, Chat
from logitree_nodes.text.dialects import RESULTS
from logitree_nodes.text.habits import Render
from logitree_nodes.text.parts import Part

_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # A tag is cut nowhere.
_LONGEST_CUE = 4096
_REMEDY = "send the turn as a continuation of the messages before it"


def find_turns(given: dict[str, Any], render: Render) -> Steps[tuple[list[Part], list[Stretch]]]:
    """A turn whose `weight` is 0 is only read, as in OpenAI's files for fine-tuning."""
    chat = yield from Chat.read(given, render, add_generation_prompt=False)
    replies = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not (scored := {at for at in replies if chat.messages[at].get("weight") != 0}):
        raise InputError(
            f"messages has no turn of the assistant{' whose weight is not 0' * bool(replies)}: "
            "add one, or send a continuation"
        )
    parts, tracer = (yield from chat.parts(render)), Tracer(replies)
    text, stretches = tracer.read((yield from chat.text(_traced(render, tracer))))
    if text != "".join(x if isinstance(x, str) else IDS for x, _ in parts):
        raise InputError(f"the chat template hides where its turns are: {_REMEDY}")
    stretches = [stretch for stretch in stretches if stretch.message in scored]
    if generated := [stretch for stretch in stretches if stretch.generated]:
        return parts, generated
    if lost := scored - {stretch.message for stretch in stretches}:
        raise InputError(f"the chat template writes no turn for messages[{min(lost)}]: {_REMEDY}")
    cues, found = dict[bool, list[str]](), list[Stretch]()
    for message, start, end, _ in stretches:
        if not found or found[-1].message != message:
            if (after_tool := chat.messages[message - 1]["role"] in RESULTS) not in cues:
                cues[after_tool] = yield from _cues(chat, render, message)
            start = max(_after(x, text, start, end, opens=not message) for x in cues[after_tool])
        found.append(Stretch(message, start, end))
        yield
    return parts, found


def _cues(chat: Chat, render: Render, reply: int) -> Steps[list[str]]:
    """What has the model write that reply: the text after the messages before it, and the text
    that `add_generation_prompt` adds. A template may show it in only one of these ways."""
    before = chat.messages[:reply]
    if not any(message["role"] == "user" for message in before):
        before += chat.habits.applied([{"role": "user", "content": "?"}])
    tracer, variables = Tracer([len(before) - 1]), chat.variables | {"messages": before}
    cued = yield from _traced(render, tracer)(variables | {"add_generation_prompt": True})
    text, last = tracer.read(cued)
    plain = yield from render(variables | {"add_generation_prompt": False})
    cut = max(len(text) - _LONGEST_CUE, 0)
    starts = [cut + _shared(text[cut:], plain[cut:]), *(stretch.end for stretch in last[-1:])]
    return [text[max(start, cut) :] for start in starts]


def _traced(render: Render, tracer: Tracer) -> Render:
    return lambda variables: render(tracer.variables(variables))


def _after(cue: str, text: str, start: int, end: int, *, opens: bool) -> int:
    """An earlier turn may have only the start of the cue, as when its reasoning is dropped."""
    if opens:  # A chat that opens with a reply may have a system prompt first.
        start = max(text.find(cue, start, end), start)
    return start + _shared(cue, text[start : min(start + len(cue), end)])


def _shared(ours: str, theirs: str) -> int:
    """The length of the whole pieces with which both begin."""
    length = len(commonprefix([ours, theirs]))
    return next((x.start() for x in _PIECE.finditer(ours) if x.end() > length), length)
