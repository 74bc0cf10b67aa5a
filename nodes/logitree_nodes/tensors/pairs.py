"""The prompt and continuation pairs of a request, checked and typed."""

import math
from dataclasses import dataclass

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.scoring import rules
from logitree_nodes.tensors.rows import check_cells, column, naming_request, unpad

MAX_TOP_K = 1024


@dataclass(frozen=True)
class Pair:
    prompt: Ints
    continuation: Ints
    temperature: float
    top_k: int
    top: int  # How many top ids its summary needs: `top_k`, and one more than can be banned.
    over_ctx: bool
    scored: bool


def read_pairs(inputs: Tensors, card: Card, vocabulary: int) -> list[Pair]:
    """Raises for the first bad row, so that nothing runs unless all can."""
    rows, width = inputs["continuation_ids"].shape
    options = zip(
        column(inputs, "temperature", 1.0, rows),
        column(inputs, "top_k", 0, rows),
        column(inputs, "dry_run", False, rows),
        strict=True,
    )
    pairs = []
    for row, (temperature, top_k, dry_run) in enumerate(options):
        with naming_request(row):
            prompt, continuation = unpad(inputs, "prompt", row), unpad(inputs, "continuation", row)
            rules.check(prompt, continuation, vocabulary, card.state_tokens)
            if not 0 < temperature < math.inf:
                raise InputError(f"temperature must be finite and above 0, not {temperature}")
            if not 0 <= top_k <= MAX_TOP_K:
                raise InputError(f"top_k must be from 0 to {MAX_TOP_K}, not {top_k}")
        over_ctx = not rules.fits(prompt, continuation, card.context)
        top_k = 0 if over_ctx else top_k  # Or a long row that is not scored would widen them all.
        top = max(top_k, len(card.banned_ids) + 1)
        scored = not (over_ctx or dry_run)
        pairs.append(Pair(prompt, continuation, temperature, top_k, top, over_ctx, scored))
    check_cells(rows, width, max(pair.top for pair in pairs))
    return pairs
