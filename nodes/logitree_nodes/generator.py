"""The generate node: each step is one call to the logits node, for every running generation."""

import numpy as np

from logitree_nodes.generation.options import read_options
from logitree_nodes.generation.run import Run, Vocabulary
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
        self._vocabulary = Vocabulary(tokenizer, special_ids, Speller(tokenizer))
        self._logits_model = setup.parameters.get("logits_model", "logits")
        self._most = min(
            setup.integer("max_running", 64, least=1),
            MAX_CELLS // max(self._card.vocabulary, self._card.context),
        )
        self._runs: list[Run] = []  # Those past the first `_most` wait.

    def submit(self, request: Request, reply: Reply) -> None:
        options = read_options(request, self._card.vocabulary)
        parts = self._prompts.read(options.prompt)
        prompt = self._encoder.encode_prompt(parts, add_bos=options.add_bos)
        name = "text_input" if options.text_input else "the prompt"
        rules.check_input(name, np.array(prompt.prompt, np.int64), self._card)
        if any(prompt.spans):  # Here, since the logits node would refuse all who share its call.
            self._card.check_isolation()
        self._runs.append(Run(prompt, options, self._card, self._vocabulary, reply))

    def step(self) -> bool:
        self._runs = [run for run in self._runs if run.reply.awaited()]
        if runs := self._runs[: self._most]:
            self._advance({run: run.next_input() for run in runs})
        return bool(self._runs)

    def _advance(self, rows: dict[Run, list[int]]) -> None:
        try:
            outputs = self._next_logits(list(rows), list(rows.values()))
        except Exception as error:
            for run, ids in rows.items():  # Find whose fault it is.
                run.reply.fail(error) if len(rows) == 1 else self._advance({run: ids})
            return
        for row, run in enumerate(rows):
            counts = (int(outputs[name][row, 0]) for name in _COUNTS)
            try:
                run.advance(outputs["last_logits"][row, 0], *counts, shared=len(rows) > 1)
            except Exception as error:
                run.reply.fail(error)

    def _next_logits(self, runs: list[Run], rows: list[list[int]]) -> Tensors:
        ids = pad(rows)
        inputs = {
            "input_ids": ids,
            "attention_mask": (ids >= 0).astype(np.int64),
            "lease": to_column([run.lease for run in runs], object),
            "cache": to_column([run.options.cache for run in runs], bool),
            "cache_salt": to_column([run.options.cache_salt for run in runs], object),
        }
        if any(run.spans for run in runs):
            inputs["input_spans"] = pad([run.spans for run in runs], 0)
        return self.setup.call(self._logits_model, inputs, ["last_logits", *_COUNTS])
