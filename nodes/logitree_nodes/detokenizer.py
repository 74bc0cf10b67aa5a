"""The detokenizer node: the texts of scored and predicted tokens, or texts one token longer."""

from pathlib import Path

import numpy as np

from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Node, Request, Setup, Tensors
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import naming_request
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.spelling import Speller
from logitree_nodes.text.whole_texts import LogitsToTexts, stands_alone


class Detokenizer(Node):
    quick = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._spell = None if stands_alone(setup) else _ScoredTokens(setup.path("model_dir"))
        self._logits_to_texts = LogitsToTexts(setup)

    def infer(self, request: Request) -> Tensors:
        inputs = request.inputs
        if "logits" in inputs or "input_ids" in inputs or not self._spell:
            return self._logits_to_texts(inputs)
        return self._spell(inputs)


class _ScoredTokens:
    def __init__(self, folder: Path) -> None:
        card = Card.read(folder)
        self._start_ids = {card.bos_id, card.eos_id}
        self._encoder = PairEncoder.load(folder)
        self._speller = Speller(self._encoder.tokenizer)

    def __call__(self, inputs: Tensors) -> Tensors:
        shape = (pairs := PaddedPairs(inputs)).shape
        predicted = inputs.get("predicted_ids", np.full((*shape, 1), -1))  # [B, C, 1 + top_k]
        if predicted.shape[:2] != shape or not predicted.shape[2]:
            raise InputError(f"predicted_ids must have ids for each continuation id, {list(shape)}")
        tokens = np.full(shape, b"", object)
        argmax_text = np.full((shape[0], 1), b"", object)
        top_tokens = np.full(predicted[:, :, 1:].shape, b"", object)
        for row in range(shape[0]):
            with naming_request(row):
                prompt, continuation = (ids.tolist() for ids in pairs[row])
            if len(prompt) == 1 and prompt[0] in self._start_ids:
                prompt = []  # The text starts here, so a tokenizer's dummy space is not part of it.
            length = len(continuation)
            tokens[row, :length] = [text.encode() for text in self._speller(prompt, continuation)]
            argmax = [token for token in predicted[row, :length, 0].tolist() if token >= 0]
            argmax_text[row] = "".join(self._speller(prompt, argmax)).encode()
            previous = [prompt[-1] if prompt else None, *continuation]
            for at, rank in np.argwhere(predicted[row, :length, 1:] >= 0).tolist():
                token = int(predicted[row, at, 1 + rank])
                top_tokens[row, at, rank] = self._speller.label(previous[at], token).encode()
        return {"tokens": tokens, "argmax_text": argmax_text, "top_tokens": top_tokens}
