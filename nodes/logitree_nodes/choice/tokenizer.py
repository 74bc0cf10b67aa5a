"""The choice_tokenizer node: from B prompts with their choices to one row of ids per choice."""

from typing import NamedTuple

import numpy as np

from logitree_nodes.choice.ranking import METHODS
from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.forks import greedy_top_k
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import (
    check_cells,
    column,
    decode_text,
    naming_request,
    pad,
    to_column,
)
from logitree_nodes.text.boundary import NO_IDS, PairEncoder, Split, encoding_options
from logitree_nodes.text.dry_runs import DryRuns
from logitree_nodes.text.prompts import PromptReader
from logitree_nodes.text.word_cache import Neighbours

MAX_ROWS = 65536
"""The batch size of the nodes that follow."""

_PASSED_ON = ("cache", True, bool), ("cache_salt", b"", object), ("dry_run", False, bool)


class _Row(NamedTuple):
    place: tuple[int, int, int]  # The request, the choice, and 1 if it is scored with no prompt.
    prompt: Ints
    continuation: Ints
    spans: Ints = NO_IDS
    top_k: int = 0
    choice_set: int = 0


class ChoiceTokenizer(TakingTurns):
    stateless = True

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
        outputs |= same_build.mark(self._card.fingerprint, len(owners))
        return outputs | {
            f"row_{name}": to_column(column(inputs, name, default, count), dtype)[owners]
            for name, default, dtype in _PASSED_ON
        }

    def _encode(self, inputs: Tensors, has_sets: bool) -> Steps[Tensors]:
        rows, splits, among = list[_Row](), [], Neighbours(self._encoder.words)
        for at, method in enumerate(column(inputs, "method", b"sum", len(inputs["choices"]))):
            with naming_request(at):
                room = MAX_ROWS - len(rows)
                splits.append((yield from self._split(inputs, at, method, room, among)))
                rows += yield from self._rows(splits[-1], at, method, has_sets)
        return PaddedPairs.write((row.prompt, row.continuation) for row in rows) | {
            "prompt_spans": pad([row.spans for row in rows], 0),
            "top_k": to_column([row.top_k for row in rows], np.int64),
            "choice_set": to_column([row.choice_set for row in rows], np.int64),
            "places": np.array([row.place for row in rows], np.int64),
            "prompt_overlap": to_column([split.overlap.encode() for split in splits], object),
            "isolated": to_column(
                [len(split.spans) and split.spans.any() for split in splits], bool
            ),
        }

    def _split(
        self, inputs: Tensors, at: int, method: bytes, room: int, among: Neighbours
    ) -> Steps[Split]:
        if method not in METHODS:
            raise InputError(f"method must be one of {b', '.join(METHODS).decode()}")
        given = inputs["choices"][at].tolist()
        while given and not given[-1]:  # The padding.
            given.pop()
        if not (count := len(given)):
            raise InputError("no choices")
        if count * (2 if method == b"pmi" else 1) > room:
            raise InputError(f"a call takes {MAX_ROWS} choices at most, and pmi's count twice")
        choices = [decode_text(choice, "a choice") for choice in given]
        parts, options = (yield from self._prompts.row(inputs, at)), encoding_options(inputs, at)
        encoding = self._encoder.encode(
            parts, choices, **options, name="choices[{}]", wants_ends=False, among=among
        )
        split, vocabulary = (yield from encoding), self._card.vocabulary
        if rules.are_plain(split.prompt, split.continuations, self._card):
            return split
        rules.check(split.prompt, split.continuations[0], vocabulary, self._card.state_tokens)
        for choice, ids in enumerate(split.continuations):
            rules.check_range(f"the ids of choices[{choice}]", ids, vocabulary)
            yield
        return split

    def _rows(self, split: Split, at: int, method: bytes, has_sets: bool) -> Steps[list[_Row]]:
        prompt, spans, choices, *_ = split
        if not rules.fits(len(prompt), len(longest := max(choices, key=len)), self._card.context):
            return [_Row((at, 0, 0), prompt, longest, spans)]  # Enough to say so.
        check_cells("prompt_ids", len(choices), len(prompt))
        top_k, number = [0] * len(choices), 0
        if method == b"greedy":
            top_k, number = (yield from greedy_top_k(choices, has_sets)), at + 1
        rows = [_Row((at, n, 0), prompt, x, spans, top_k[n], number) for n, x in enumerate(choices)]
        if method == b"pmi":
            start = self._encoder.with_start(NO_IDS)
            rows += [_Row((at, n, 1), start, ids) for n, ids in enumerate(choices)]
        return rows
