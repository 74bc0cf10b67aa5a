"""What a summary keeps of a divergence's tokens."""

from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import pairwise, repeat

import msgspec
import numpy as np

from logitree import Divergence
from logitree_cli.jobs.requests.items import Item

_BLOCK = 256  # Neighbouring tokens are alike, so a standard error counts blocks of about so many.
_MOST_MOVED, _CONTEXT_CHARACTERS = 10, 60


class Moved(msgspec.Struct, frozen=True):
    kl: float
    place: str  # Of its row in the input.
    position: int
    context: str
    token: str
    logprob: float
    against_logprob: float


def terms(item: Item, result: Divergence) -> Iterator[tuple[str, float, float]]:
    """Of each measure, what each block adds above and below the line."""
    if not (count := result.token_count):
        return
    own = result.kl, result.same_top, result.logprobs, result.against_logprobs
    edges = np.linspace(0, count, max(round(count / _BLOCK), 1) + 1).astype(int)
    kl, same, ours, theirs = np.add.reduceat(np.array(own, float), edges[:-1], axis=1)
    sums = {"mean_kl": kl, "same_top": same, "per_token": ours, "against_per_token": theirs}
    for name, values in (sums | {"lost_per_token": theirs - ours}).items():
        for value, (start, stop) in zip(values.tolist(), pairwise(edges.tolist()), strict=True):
            yield name, value, stop - start
    if result.kl and _starts_bare(item):
        kl[0] -= result.kl[0]
        edges[0] = 1
    yield from zip(repeat("mean_kl_in_context"), kl.tolist(), np.diff(edges).tolist())


def _starts_bare(item: Item) -> bool:
    """Then its first token has the same KL in every row, and often by far the largest."""
    return not item.question.requests[0].form[1]


def of_row(item: Item, result: Divergence) -> Iterator[Moved]:
    """JSON could not store one that is not finite, and the mean shows it."""
    if not (result.kl and result.tokens and result.logprobs and result.against_logprobs):
        return
    prompt = prompt if isinstance(prompt := item.question.requests[0].prompt, str) else ""
    columns = np.array([result.kl, result.logprobs, result.against_logprobs])
    kl = np.where(np.isfinite(columns).all(axis=0), columns[0], 0)
    kl[0] *= not _starts_bare(item)
    for at in np.argsort(-kl, kind="stable")[: min(_MOST_MOVED, np.count_nonzero(kl))].tolist():
        before = "".join(result.tokens[max(at - _CONTEXT_CHARACTERS, 0) : at])
        context = (prompt[-_CONTEXT_CHARACTERS:] + before)[-_CONTEXT_CHARACTERS:]
        own, ours, theirs = columns[:, at].tolist()
        yield Moved(own, item.place, at, context, result.tokens[at], ours, theirs)


def most(moved: Iterable[Moved]) -> tuple[Moved, ...]:
    return tuple(nlargest(_MOST_MOVED, moved, key=lambda own: own.kl))
