"""The generate node: each step asks the logits node for every running generation's candidates.

Those that cannot choose from theirs get whole rows, in a second call that computes no token again.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, pairwise, starmap

import numpy as np

from logitree_nodes.generation.generation import Generation, Lexicon
from logitree_nodes.generation.options import read_options
from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Node, Reply, Request, Setup, Tensors, together
from logitree_nodes.runtime.turns import Steps, Turns
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import SUMMARY_NAMES, Summary
from logitree_nodes.tensors.rows import MAX_CELLS, pad, pad_side, to_column
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.prompts import PromptReader

_log = logging.getLogger(__name__)

_REFUSALS = 3  # Triton's error does not tell a model that takes no pairs from one that is busy.


class Generator(Node):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        self._prompts = PromptReader(self._card)
        self._lexicon = Lexicon(self._encoder.tokenizer)
        self._logits_model = setup.parameters.get("logits_model", "logits")
        self._checked = same_build.outputs_to_check(setup, self._logits_model, "logits")
        self._refusals = 0.0  # Calls for summaries that failed, before any did not.
        # In one call, a generation has a whole row of logits, or up to two of ids and candidates.
        cells = max(self._card.vocabulary, 2 * self._card.context, 2 * rules.MAX_TOP_K)
        self._most = min(setup.integer("max_running", 64, least=1), MAX_CELLS // cells)
        self._open: list[Generation] = []  # Those past the first `_most` wait.
        self._starting = Turns()
        if self._card.unapplied:
            _log.warning(
                "Of this model's generation_config.json, generation does not apply %s",
                ", ".join(self._card.unapplied),
            )

    def submit(self, request: Request, reply: Reply) -> None:
        self._starting.start(self._start(request, reply), reply)

    def step(self) -> bool:
        more_to_start = self._starting.step()
        self._open = [generation for generation in self._open if generation.reply.awaited()]
        if running := self._open[: self._most]:
            self._advance(running)
        return bool(self._open) or more_to_start

    def _start(self, request: Request, reply: Reply) -> Steps[None]:
        same_build.check(self._card.fingerprint, request.inputs)
        options = read_options(request, self._card.vocabulary)
        parts = yield from self._prompts.read(options.prompt)
        split = yield from self._encoder.encode_prompt(parts, add_bos=options.add_bos)
        name = "text_input" if options.text_input else "the prompt"
        rules.check_input(name, split.prompt, self._card)
        if split.spans.any():  # Here, since the logits node would refuse all who share its call.
            self._card.check_isolation()
        self._open.append(Generation(split, options, self._card, self._lexicon, reply))

    def _advance(self, running: list[Generation]) -> None:
        """A second call runs the head again, and an export's whole model, so it must be for few."""
        rows_only = self._card.padded or self._refusals >= _REFUSALS
        if rows_only or 2 * sum(each.wants_row for each in running) >= len(running):
            together(self._read_rows, running)
            return
        undecided: list[Generation] = []
        together(partial(self._read_summaries, undecided), running)
        if undecided:
            together(self._read_rows, undecided)

    def _read_summaries(self, undecided: list[Generation], running: list[Generation]) -> None:
        questions = [each.questions() for each in running]
        askers = [each for each, own in zip(running, questions, strict=True) for _ in own]
        inputs = pad_side("prompt", [each.fed_ids for each in askers]) | {
            "continuation_ids": np.zeros((len(askers), 1), np.int64),  # Any id: it is not fed.
            "temperature": to_column([each.temperature for each in chain(*questions)], np.float64),
            "top_k": to_column([each.top_k for each in chain(*questions)], np.int64),
        }
        try:
            outputs = self._call(askers, inputs, "prompt_spans", SUMMARY_NAMES)
        except Exception:
            if len(running) > 1:
                raise  # Each is tried alone.
            outputs = {}
        if not outputs:  # Here, once the failure has let go of its memory.
            self._do_without_summaries(running)
            return
        self._refusals = -math.inf
        summary = Summary(*(outputs[name] for name in SUMMARY_NAMES))
        bounds = pairwise(accumulate(map(len, questions), initial=0))
        for generation, rows in zip(running, starmap(range, bounds), strict=True):
            generation.count(*_counts(outputs, rows), shared=len(running) > 1)
            with _failing_alone(generation):
                if not generation.take_summaries([summary[row] for row in rows]):
                    undecided.append(generation)

    def _do_without_summaries(self, running: list[Generation]) -> None:
        """`logits_model` may be a user's own, which takes `input_ids` alone."""
        self._read_rows(running)
        self._refusals += 1
        if self._refusals == _REFUSALS:
            _log.warning("%s takes no pairs, so generation asks for whole rows", self._logits_model)

    def _read_rows(self, running: list[Generation]) -> None:
        ids = pad([each.fed_ids for each in running])
        inputs = {"input_ids": ids, "attention_mask": (ids >= 0).astype(np.int64)}
        outputs = self._call(running, inputs, "input_spans", ["last_logits"])
        for row, generation in enumerate(running):
            generation.count(*_counts(outputs, [row]), shared=len(running) > 1)
            with _failing_alone(generation):
                generation.take_row(outputs["last_logits"][row, 0])

    def _call(
        self, rows: list[Generation], inputs: Tensors, spans_name: str, outputs: list[str]
    ) -> Tensors:
        inputs = inputs | {
            "lease": to_column([each.lease for each in rows], object),
            "cache": to_column([each.options.cache for each in rows], bool),
            "cache_salt": to_column([each.options.cache_salt for each in rows], object),
        }
        if any(each.spans for each in rows):
            inputs[spans_name] = pad([each.spans for each in rows], 0)
        names = [*outputs, "tokens_computed", "forward_passes", *self._checked]
        found = self.setup.call(self._logits_model, inputs, names)
        same_build.check(self._card.fingerprint, found, "model_fingerprint")
        return found


def _counts(outputs: Tensors, rows: Sequence[int]) -> tuple[int, int]:
    """The tokens that these rows computed, and the passes of their call."""
    computed = sum(int(outputs["tokens_computed"][row, 0]) for row in rows)
    return computed, int(outputs["forward_passes"][0, 0])


@contextmanager
def _failing_alone(generation: Generation) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        generation.reply.fail(error)
