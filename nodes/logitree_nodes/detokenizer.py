"""The detokenizer node: the texts of scored and predicted tokens, or texts one token longer."""

from itertools import filterfalse
from pathlib import Path

import numpy as np

from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.arrays import Array, Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import blocks, decode_text, naming_request, require
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.spelling import CONTEXT_TOKENS, Speller, as_in_source
from logitree_nodes.text.whole_texts import LogitsToTexts, stands_alone


class Detokenizer(TakingTurns):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._spell = None if stands_alone(setup) else _ScoredTokens(setup.path("model_dir"))
        self._logits_to_texts = LogitsToTexts(setup)

    def work(self, request: Request) -> Steps[Tensors]:
        inputs = request.inputs
        same_build.check(self._spell.fingerprint if self._spell else "", inputs)
        if "logits" in inputs or "input_ids" in inputs or not self._spell:
            return self._logits_to_texts(inputs)
        return self._spell(inputs)


class _ScoredTokens:
    def __init__(self, folder: Path) -> None:
        card = Card.read(folder)
        self.fingerprint, self._start_ids = card.fingerprint, {card.bos_id, card.eos_id}
        self._encoder = PairEncoder.load(folder)
        self._speller = Speller(self._encoder.tokenizer)

    def __call__(self, inputs: Tensors) -> Steps[Tensors]:
        pairs = PaddedPairs(inputs)
        shape = yield from pairs.scored_shape()
        predicted = inputs.get("predicted_ids", np.full((*shape, 1), -1))  # [B, C, 1 + top_k]
        if predicted.shape[:2] != shape or not predicted.shape[2]:
            raise InputError(f"predicted_ids must have ids for each continuation id, {list(shape)}")
        if has_source := "scored_text" in inputs or "token_ends" in inputs:
            require(inputs, "scored_text", "token_ends")
            if inputs["token_ends"].shape != shape:
                raise InputError(f"token_ends must have the shape of the ids, {list(shape)}")
        tokens = np.full(shape, b"", object)
        argmax_text = np.full((shape[0], 1), b"", object)
        top_tokens = np.full(predicted[:, :, 1:].shape, b"", object)
        done = set[int]()
        if not (pairs.masks or top_tokens.size):
            done = yield from self._in_ascii(inputs, pairs, predicted, tokens, argmax_text)
        for row in filterfalse(done.__contains__, range(shape[0])):
            with naming_request(row):
                prompt, ids = pairs[row]
            texts = list[str]()
            for start, stop in pairs.masks.runs(row, len(ids)):
                context, run = self._context(prompt, ids[:start]), ids[start:stop].tolist()
                own = slice(len(texts), len(texts) + len(run))
                texts += yield from self._speller.texts(context, run)
                argmax = (best := predicted[row, own, 0])[best >= 0].tolist()
                spelt = yield from self._speller.texts(context, argmax)
                argmax_text[row, 0] += "".join(spelt).encode()
                previous = [context[-1] if context else None, *run]
                yield from self._label(previous, predicted[row, own, 1:], top_tokens[row, own])
            if has_source:
                source = decode_text(raw := inputs["scored_text"][row, 0], "scored_text", len(raw))
                texts = as_in_source(texts, source, inputs["token_ends"][row, : len(texts)])
            tokens[row, : len(texts)] = [text.encode() for text in texts]
        return {"tokens": tokens, "argmax_text": argmax_text, "top_tokens": top_tokens}

    def _in_ascii(
        self, inputs: Tensors, pairs: PaddedPairs, predicted: Ints, tokens: Array, best: Array
    ) -> Steps[set[int]]:
        """Fills in the usual rows, which need none of the rest, and tells which those were."""
        prompts, ids, done = inputs["prompt_ids"], inputs["continuation_ids"], set()
        sources, spell = inputs.get("scored_text"), self._speller.in_ascii
        for block in blocks(len(ids), 64 * ids.shape[1]):
            lengths = (pairs.lengths(side)[block].tolist() for side in ("prompt", "continuation"))
            rows = zip(*lengths, ids[block].tolist(), predicted[block, :, 0].tolist(), strict=True)
            for row, (before, length, own, argmax) in enumerate(rows, block.start):
                if not (1 < before <= prompts.shape[1] and 0 < length <= len(own)):
                    continue
                context = [prompts.item(row, before - 1)]
                texts, spelt = spell(context, own[:length]), spell(context, argmax[:length])
                if texts and spelt and (sources is None or sources[row, 0] == b"".join(texts)):
                    tokens[row, :length], best[row, 0] = texts, b"".join(spelt)
                    done.add(row)
            yield
        return done

    def _context(self, prompt: Ints, read: Ints) -> list[int]:
        context: list[int] = prompt[-CONTEXT_TOKENS:].tolist() + read[-CONTEXT_TOKENS:].tolist()
        if len(context) == 1 and context[0] in self._start_ids:
            return []  # The text starts here, so a dummy space is not part of it.
        return context

    def _label(self, previous: list[int | None], top_ids: Ints, into: Array) -> Steps[None]:
        label = self._speller.label
        for at in np.flatnonzero((top_ids >= 0).any(axis=1)):
            into[at] = [label(previous[at], other).encode() for other in top_ids[at].tolist()]
            yield
        yield
