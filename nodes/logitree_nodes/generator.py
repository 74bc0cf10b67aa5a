"""The generate node: each step is one call to the logits node, for every running generation."""

import logging

import numpy as np

from logitree_nodes.generation.generation import Generation, Lexicon
from logitree_nodes.generation.options import read_options
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Node, Reply, Request, Setup, together
from logitree_nodes.runtime.turns import Steps, Turns
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.rows import MAX_CELLS, pad, to_column
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.prompts import PromptReader

_log = logging.getLogger(__name__)

_COUNTS = "tokens_computed", "forward_passes"


class Generator(Node):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        self._prompts = PromptReader(self._card)
        self._lexicon = Lexicon(self._encoder.tokenizer)
        self._logits_model = setup.parameters.get("logits_model", "logits")
        self._most = min(
            setup.integer("max_running", 64, least=1),
            MAX_CELLS // max(self._card.vocabulary, self._card.context),
        )
        self._open: list[Generation] = []  # Those past the first `_most` wait.
        self._starting = Turns()
        if self._card.unapplied:
            _log.warning(
                "Generation does not apply this model's generation_config.json, which sets %s",
                ", ".join(self._card.unapplied),
            )

    def submit(self, request: Request, reply: Reply) -> None:
        self._starting.start(self._start(request, reply), reply)

    def step(self) -> bool:
        more_to_start = self._starting.step()
        self._open = [generation for generation in self._open if generation.reply.awaited()]
        if running := self._open[: self._most]:
            together(self._advance, running)
        return bool(self._open) or more_to_start

    def _start(self, request: Request, reply: Reply) -> Steps[None]:
        options = read_options(request, self._card.vocabulary)
        parts = yield from self._prompts.read(options.prompt)
        split = yield from self._encoder.encode_prompt(parts, add_bos=options.add_bos)
        name = "text_input" if options.text_input else "the prompt"
        rules.check_input(name, split.prompt, self._card)
        if split.spans.any():  # Here, since the logits node would refuse all who share its call.
            self._card.check_isolation()
        self._open.append(Generation(split, options, self._card, self._lexicon, reply))

    def _advance(self, running: list[Generation]) -> None:
        inputs = {
            "input_ids": (ids := pad([each.next_input() for each in running])),
            "attention_mask": (ids >= 0).astype(np.int64),
            "lease": to_column([each.lease for each in running], object),
            "cache": to_column([each.options.cache for each in running], bool),
            "cache_salt": to_column([each.options.cache_salt for each in running], object),
        }
        if any(each.spans for each in running):
            inputs["input_spans"] = pad([each.spans for each in running], 0)
        outputs = self.setup.call(self._logits_model, inputs, ["last_logits", *_COUNTS])
        for row, generation in enumerate(running):
            counts = (int(outputs[name][row, 0]) for name in _COUNTS)
            try:
                generation.advance(outputs["last_logits"][row, 0], *counts, shared=len(running) > 1)
            except Exception as error:
                generation.reply.fail(error)
