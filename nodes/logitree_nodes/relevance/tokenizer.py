"""The rerank_tokenizer node: from B queries with their documents to one or two rows of ids each."""

from functools import lru_cache

import numpy as np

from logitree_nodes.relevance import methods
from logitree_nodes.relevance.methods import SETTINGS, Judge
from logitree_nodes.relevance.prompts import Cutting, Prompts
from logitree_nodes.relevance.template import MAX_TEMPLATE_BYTES
from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, ModelError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import column, columns, decode_text, naming_request, to_column
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.dry_runs import DryRuns

_PASSED_ON = ("cache", True, bool), ("cache_salt", b"", object), ("dry_run", False, bool)
_CUTTING = {"truncate": False, "max_tokens_per_doc": 0, "truncation_direction": b"right"}


class RerankTokenizer(TakingTurns):
    stateless = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        encoder = PairEncoder.load(setup.path("model_dir"))
        self._prompts, self._dry_runs = Prompts(encoder, self._card.context), DryRuns()
        self._has_token = lambda name: encoder.tokenizer.token_to_id(name) is not None
        given = {name: x for name in SETTINGS if (x := setup.parameters.get(f"rerank_{name}"))}
        self._standing = {"method": methods.usual_method(self._card)} | given
        try:
            if given:
                methods.judge(given, self._standing, self._has_token)
        except InputError as error:
            raise ModelError(f"the settings for reranking are wrong: {error}") from None

    def work(self, request: Request) -> Steps[Tensors]:
        count = len((inputs := request.inputs)["document"])
        if not count or any(len(array) != count for array in inputs.values()):
            raise InputError("the inputs must have one batch size, of 1 or more")
        outputs = yield from self._dry_runs.recall(inputs, self._encode(inputs, count))
        outputs["model_fingerprint"] = to_column([self._card.fingerprint.encode()] * count, object)
        owners = np.arange(count).repeat(outputs["row_counts"][:, 0])
        outputs |= same_build.mark(self._card.fingerprint, len(owners))
        return outputs | {
            f"row_{name}": to_column(column(inputs, name, default, count), dtype)[owners]
            for name, default, dtype in _PASSED_ON
        }

    def _encode(self, inputs: Tensors, count: int) -> Steps[Tensors]:
        settings = columns(inputs, count, **dict.fromkeys(SETTINGS, b""))
        rows = zip(settings, columns(inputs, count, **_CUTTING), strict=True)
        prompts, used, judge_of, card = [], [], lru_cache(1)(self._judge), self._card
        for row, (own, cutting) in enumerate(rows):
            with naming_request(row):
                judge, (query, document) = judge_of(*own), _texts(inputs, row)
                prompt = yield from self._prompts.fitted(
                    judge, query, document, self._cutting(*cutting)
                )
                if not rules.are_plain(prompt.ids, prompt.continuations, card):
                    for ids in prompt.continuations:  # Later nodes would name another row.
                        rules.check(prompt.ids, ids, card.vocabulary, card.state_tokens)
            prompts.append(prompt)
            used.append(judge.method.encode())
        return PaddedPairs.write((x.ids, ids) for x in prompts for ids in x.continuations) | {
            "row_counts": to_column([len(x.continuations) for x in prompts], np.int64),
            "truncated": to_column([x.truncated for x in prompts], bool),
            "token_count": to_column([x.length for x in prompts], np.int64),
            "method_used": to_column(used, object),
        }

    def _judge(self, *values: bytes) -> Judge:
        named = zip(SETTINGS, values, strict=True)
        asked = {name: decode_text(raw, name, MAX_TEMPLATE_BYTES) for name, raw in named if raw}
        return methods.judge(asked, self._standing, self._has_token)

    def _cutting(self, truncate: bool, most: int, direction: bytes) -> Cutting | None:
        if most < 0:
            raise InputError(f"max_tokens_per_doc must be 1 or more, or 0 for any, not {most}")
        if (side := direction.lower()) not in (b"left", b"right"):
            raise InputError('truncation_direction must be "right" or "left"')
        return Cutting(most or self._card.context, side == b"left") if truncate or most else None


def _texts(inputs: Tensors, row: int) -> tuple[str, str]:
    if not (query := decode_text(inputs["query"][row, 0], "the query")).strip():
        raise InputError("the query is empty")
    return query, decode_text(inputs["document"][row, 0], "the document")
