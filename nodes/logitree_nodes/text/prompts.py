"""Reads a prompt, which comes as a text, as parts or as messages."""

import reprlib
from collections.abc import Mapping
from typing import Any

from logitree_nodes.runtime.card import Card, Feature
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.tensors.rows import decode_text
from logitree_nodes.text.authors import Stretch
from logitree_nodes.text.chat import chat_parts
from logitree_nodes.text.dialects import known_words, standard_chat
from logitree_nodes.text.parts import Part, read_json, read_parts
from logitree_nodes.text.template import ChatTemplate
from logitree_nodes.text.turns import find_turns

FORMS = "prompt", "parts", "messages"


class PromptReader:
    def __init__(self, card: Card) -> None:
        sources = {"default": card.chat_template, **card.named_templates}
        self._templates = {
            name: ChatTemplate(source, card.special_tokens)
            for name, source in sources.items()
            if source
        }
        self._known = known_words(" ".join(filter(None, sources.values())))
        self._has_no_template = (
            "this model was built before chat templates: build it again"
            if card.lacks(Feature.CHATS_AND_PARTS)
            else f"{card.name or 'this model'} has no chat template: send a prompt in place of "
            "messages, or give it one with --chat-template"
        )

    def row(self, inputs: Tensors, row: int) -> Steps[list[Part]]:
        return _as_asked((yield from self.read(_forms(inputs, row))), inputs, row)

    def turns(self, inputs: Tensors, row: int) -> Steps[tuple[list[Part], list[Stretch], bool]]:
        """A whole chat, what in it is the assistant's, and whether that is its last message."""
        chat = self._chat(_in_use(_forms(inputs, row))[1])
        parts, stretches = yield from find_turns(chat, self._render)
        is_last = stretches[-1].message == len(chat["messages"]) - 1
        return _as_asked(parts, inputs, row), stretches, is_last

    def read(self, forms: Mapping[str, bytes]) -> Steps[list[Part]]:
        name, text = _in_use(forms)
        if name == "parts":
            return read_parts(read_json(text, name), "prompt")
        if name == "messages":
            return (yield from chat_parts(self._chat(text), self._render))
        return [Part(text)] if text else []

    def _chat(self, text: str) -> dict[str, Any]:
        if not self._templates:
            raise InputError(self._has_no_template)
        return standard_chat(read_json(text, "messages"), self._known)

    def _render(self, variables: dict[str, Any]) -> Steps[str]:
        """A request may name a template, and never bring one."""
        if variables.get("sanitize_control_tokens"):
            raise InputError(
                "sanitize_control_tokens is not supported: remove special tokens from the messages"
            )
        for_tools = variables.get("tools") is not None and "tool_use" in self._templates
        name = variables.get("chat_template") or ("tool_use" if for_tools else "default")
        if not isinstance(name, str) or name not in self._templates:
            raise InputError(
                f"this model has no chat template named {reprlib.repr(name)}: set chat_template in "
                f"chat_template_kwargs to one of {', '.join(self._templates)}"
            )
        return self._templates[name].render(variables)


def _forms(inputs: Tensors, row: int) -> dict[str, bytes]:
    return {name: inputs[name][row, 0] for name in FORMS if name in inputs}


def _in_use(forms: Mapping[str, bytes]) -> tuple[str, str]:
    """An empty form is not in use, so that the rows of one call may differ."""
    if not forms:
        raise InputError("the prompt is missing: send it as text, as parts or as messages")
    if len(used := [name for name, raw in forms.items() if raw]) > 1:
        raise InputError(f"send either {used[0]} or {used[1]}, not both")
    return (used[0], decode_text(forms[used[0]], used[0])) if used else ("prompt", "")


def _as_asked(parts: list[Part], inputs: Tensors, row: int) -> list[Part]:
    if "isolate" in inputs and not inputs["isolate"][row, 0]:
        return [Part(part.content) for part in parts]
    return parts
