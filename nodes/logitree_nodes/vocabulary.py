"""The vocabulary node: whole texts to ids and back, with nothing cut, and the model's card."""

import msgspec
import numpy as np

from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.rows import (
    column,
    decode_text,
    naming_request,
    pad,
    pad_side,
    to_column,
    unpad,
)
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.encoding import ID
from logitree_nodes.text.spelling import Speller, ends_in_source


class Vocabulary(TakingTurns):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        self._speller = Speller(self._encoder.tokenizer)
        self._limit, self._fingerprint = card.embeddings, card.fingerprint
        self._card = msgspec.json.encode(msgspec.structs.replace(card, word_starts=None))

    def work(self, request: Request) -> Steps[Tensors]:
        same_build.check(self._fingerprint, inputs := request.inputs)
        if ("text" in inputs) == ("text_ids" in inputs):
            raise InputError("send either text or text_ids")
        outputs = yield from self._encode(inputs) if "text" in inputs else self._decode(inputs)
        return outputs | {"card": to_column([self._card] * len(outputs["text"]), object)}

    def _encode(self, inputs: Tensors) -> Steps[Tensors]:
        rows, ends, added = [], [], []
        for row, start in enumerate(column(inputs, "add_start", False, len(inputs["text"]))):
            with naming_request(row):
                text = decode_text(inputs["text"][row, 0], "the text")
                tokens = yield from self._encoder.tokens(text)
                rows.append(self._encoder.with_start(tokens[:, ID]) if start else tokens[:, ID])
            added.append(len(rows[-1]) - len(tokens))
            ends.append(np.pad(ends_in_source(tokens, len(text)), (added[-1], 0)))
        outputs = {"text": inputs["text"], "start_added": to_column(added, bool)}
        return outputs | pad_side("text", rows) | {"token_ends": pad(ends)}

    def _decode(self, inputs: Tensors) -> Steps[Tensors]:
        texts = []
        for row in range(len(inputs["text_ids"])):
            with naming_request(row):
                rules.check_range("ids", ids := unpad(inputs, "text", row), self._limit)
            texts.append((yield from self._speller.text(ids)).encode())
            yield
        return {"text": to_column(texts, object)}
