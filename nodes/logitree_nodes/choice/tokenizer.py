"""The choice_tokenizer node: from B prompts with their choices to one row of ids per choice."""

from dataclasses import dataclass

import numpy as np

from logitree_nodes.choice.forks import greedy_top_k
from logitree_nodes.choice.ranking import METHODS
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import column, decode_text, naming_request, pad, to_column
from logitree_nodes.text.boundary import PairEncoder, Split, encoding_options
from logitree_nodes.text.dry_runs import DryRuns
from logitree_nodes.text.prompts import PromptReader

MAX_ROWS = 65536
"""The batch size of the nodes that follow."""

_PASSED_ON = ("cache", True, bool), ("cache_salt", b"", object), ("dry_run", False, bool)


@dataclass(frozen=True)
class _Row:
    place: tuple[int, int, int]  # The request, the choice, and 1 if it is scored with no prompt.
    split: Split
    top_k: int = 0
    choice_set: int = 0


class ChoiceTokenizer(TakingTurns):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        self._prompts, self._dry_runs = PromptReader(self._card), DryRuns()

    def work(self, request: Request) -> Steps[Tensors]:
        count = len((inputs := request.inputs)["choices"])
        if any(len(array) != count for array in inputs.values()):
            raise InputError("the inputs differ in batch size")
        outputs = yield from self._dry_runs.recall(
            inputs, self._encode(inputs, request.wants("choice_set"))
        )
        owners = outputs["places"][:, 0]
        outputs["model_fingerprint"] = to_column([self._card.fingerprint.encode()] * count, object)
        return outputs | {
            f"row_{name}": to_column(column(inputs, name, default, count), dtype)[owners]
            for name, default, dtype in _PASSED_ON
        }

    def _encode(self, inputs: Tensors, has_sets: bool) -> Steps[Tensors]:
        rows, firsts = list[_Row](), []
        for at, method in enumerate(column(inputs, "method", b"sum", len(inputs["choices"]))):
            with naming_request(at):
                own = yield from self._choices(inputs, at, method, MAX_ROWS - len(rows), has_sets)
            rows += own
            firsts.append(own[0].split)
            yield
        return PaddedPairs.write((row.split.prompt, row.split.continuation) for row in rows) | {
            "prompt_spans": pad([row.split.spans for row in rows], 0),
            "top_k": to_column([row.top_k for row in rows], np.int64),
            "choice_set": to_column([row.choice_set for row in rows], np.int64),
            "places": np.array([row.place for row in rows], np.int64),
            "prompt_overlap": to_column([split.overlap.encode() for split in firsts], object),
            "isolated": to_column([any(split.spans) for split in firsts], bool),
        }

    def _choices(
        self, inputs: Tensors, at: int, method: bytes, room: int, has_sets: bool
    ) -> Steps[list[_Row]]:
        if method not in METHODS:
            raise InputError(f"method must be one of {b', '.join(METHODS).decode()}")
        choices = [decode_text(choice, "a choice") for choice in inputs["choices"][at]]
        while choices and not choices[-1]:
            choices.pop()  # Padding.
        if not choices or "" in choices:
            raise InputError(f"choices[{choices.index('')}] is empty" if choices else "no choices")
        if len(choices) * (2 if method == b"pmi" else 1) > room:
            raise InputError(f"a call takes {MAX_ROWS} choices at most, and pmi's count twice")
        prompt, options = self._prompts.row(inputs, at), encoding_options(inputs, at)
        splits = self._encoder.encode_choices(prompt, choices, **options)
        for split in splits:
            ids = np.array(split.prompt), np.array(split.continuation)
            rules.check(*ids, self._card.vocabulary, self._card.state_tokens)
        top_k, number = [0] * len(splits), 0
        if method == b"greedy":
            top_k = yield from greedy_top_k([split.continuation for split in splits], has_sets)
            number = at + 1
        rows = [_Row((at, n, 0), split, top_k[n], number) for n, split in enumerate(splits)]
        if method == b"pmi":
            start = self._encoder.encode_prompt("").prompt
            alone = [Split(start, split.continuation, "") for split in splits]
            rows += [_Row((at, choice, 1), split) for choice, split in enumerate(alone)]
        return rows
