"""The vocabulary node: whole texts to ids and back, with nothing cut, and the model's card."""

import msgspec

from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Node, Request, Setup, Tensors
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.rows import (
    column,
    decode_text,
    naming_request,
    pad_side,
    to_column,
    unpad,
)
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.parts import Part
from logitree_nodes.text.tokenizer_file import text_of


class Vocabulary(Node):
    quick = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        self._limit = card.vocabulary + (card.state_tokens.count if card.state_tokens else 0)
        self._card = msgspec.json.encode(card)

    def infer(self, request: Request) -> Tensors:
        inputs = request.inputs
        if ("text" in inputs) == ("text_ids" in inputs):
            raise InputError("send either text or text_ids")
        outputs = self._encode(inputs) if "text" in inputs else self._decode(inputs)
        return outputs | {"card": to_column([self._card] * len(outputs["text"]), object)}

    def _encode(self, inputs: Tensors) -> Tensors:
        rows, added = [], []
        for row, start in enumerate(column(inputs, "add_start", False, len(inputs["text"]))):
            with naming_request(row):
                ids = self._encoder.ids(decode_text(inputs["text"][row, 0], "the text"))
                rows.append(self._encoder.encode_prompt([Part(ids)]).prompt if start else ids)
            added.append(len(rows[-1]) > len(ids))
        outputs = {"text": inputs["text"], "start_added": to_column(added, bool)}
        return outputs | pad_side("text", rows)

    def _decode(self, inputs: Tensors) -> Tensors:
        texts = []
        for row in range(len(inputs["text_ids"])):
            with naming_request(row):
                rules.check_range("ids", ids := unpad(inputs, "text", row), self._limit)
            texts.append(text_of(self._encoder.tokenizer, ids.tolist()))
        return {"text": to_column([text.encode() for text in texts], object)}
