"""Reads a prompt, which comes as a text, as parts or as messages."""

from collections.abc import Mapping

from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.tensors.rows import decode_text
from logitree_nodes.text.chat import chat_parts
from logitree_nodes.text.parts import Part, read_json, read_parts
from logitree_nodes.text.template import Template

FORMS = "prompt", "parts", "messages"


class PromptReader:
    def __init__(self, card: Card) -> None:
        source = card.chat_template
        self._template = Template(source, card.special_tokens) if source else None
        self._has_no_template = (
            "this model was built before chat templates: build it again"
            if card.format_version < 2
            else "this model has no chat template: send a prompt in place of messages"
        )

    def row(self, inputs: Tensors, row: int) -> Steps[list[Part]]:
        parts = yield from self.read({x: inputs[x][row, 0] for x in FORMS if x in inputs})
        if "isolate" in inputs and not inputs["isolate"][row, 0]:
            return [Part(part.content) for part in parts]
        return parts

    def read(self, forms: Mapping[str, bytes]) -> Steps[list[Part]]:
        """An empty form is not in use, so that the rows of one call may differ."""
        if not forms:
            raise InputError("the prompt is missing: send it as text, as parts or as messages")
        if len(used := [name for name, raw in forms.items() if raw]) > 1:
            raise InputError(f"send either {used[0]} or {used[1]}, not both")
        if not used:
            return []
        text = decode_text(forms[name := used[0]], name)
        if name == "parts":
            return read_parts(read_json(text, name), "prompt")
        if name != "messages":
            return [Part(text)]
        if not self._template:
            raise InputError(self._has_no_template)
        return (yield from chat_parts(read_json(text, name), self._template.render))
