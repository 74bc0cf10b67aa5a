"""The generate node: each step is one call to the logits node, for every running generation."""

import numpy as np

from logitree_nodes.generation.generation import Generation, Lexicon
from logitree_nodes.generation.options import read_options
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Node, Reply, Request, Setup, Tensors
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.rows import MAX_CELLS, pad, to_column
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.prompts import PromptReader
from logitree_nodes.text.spelling import Speller

_COUNTS = "tokens_computed", "forward_passes"


class Generator(Node):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        self._prompts = PromptReader(self._card)
        added = (tokenizer := self._encoder.tokenizer).get_added_tokens_decoder()
        special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._lexicon = Lexicon(tokenizer, special_ids, Speller(tokenizer))
        self._logits_model = setup.parameters.get("logits_model", "logits")
        self._most = min(
            setup.integer("max_running", 64, least=1),
            MAX_CELLS // max(self._card.vocabulary, self._card.context),
        )
        self._generations: list[Generation] = []  # Those past the first `_most` wait.

    def submit(self, request: Request, reply: Reply) -> None:
        options = read_options(request, self._card.vocabulary)
        parts = self._prompts.read(options.prompt)
        prompt = self._encoder.encode_prompt(parts, add_bos=options.add_bos)
        name = "text_input" if options.text_input else "the prompt"
        rules.check_input(name, np.array(prompt.prompt, np.int64), self._card)
        if any(prompt.spans):  # Here, since the logits node would refuse all who share its call.
            self._card.check_isolation()
        self._generations.append(Generation(prompt, options, self._card, self._lexicon, reply))

    def step(self) -> bool:
        self._generations = [
            generation for generation in self._generations if generation.reply.awaited()
        ]
        if generations := self._generations[: self._most]:
            self._advance({generation: generation.next_input() for generation in generations})
        return bool(self._generations)

    def _advance(self, rows: dict[Generation, list[int]]) -> None:
        try:
            outputs = self._next_logits(list(rows), list(rows.values()))
        except Exception as error:
            for generation, ids in rows.items():  # Find whose fault it is.
                generation.reply.fail(error) if len(rows) == 1 else self._advance({generation: ids})
            return
        for row, generation in enumerate(rows):
            counts = (int(outputs[name][row, 0]) for name in _COUNTS)
            try:
                generation.advance(outputs["last_logits"][row, 0], *counts, shared=len(rows) > 1)
            except Exception as error:
                generation.reply.fail(error)

    def _next_logits(self, generations: list[Generation], rows: list[list[int]]) -> Tensors:
        ids = pad(rows)
        inputs = {
            "input_ids": ids,
            "attention_mask": (ids >= 0).astype(np.int64),
            "lease": to_column([generation.lease for generation in generations], object),
            "cache": to_column([generation.options.cache for generation in generations], bool),
            "cache_salt": to_column(
                [generation.options.cache_salt for generation in generations], object
            ),
        }
        if any(generation.spans for generation in generations):
            inputs["input_spans"] = pad([generation.spans for generation in generations], 0)
        return self.setup.call(self._logits_model, inputs, ["last_logits", *_COUNTS])
