"""How far two models' rows of logits are apart, from a few sums over each row."""

from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Array, Doubles, Floats
from logitree_nodes.scoring import portable_math

MAXIMUM, EXP_SUM, BEST_ID, TARGET, LEAD = FIELDS = range(5)
"""What is kept of a row. With a and b as the two rows, and z as (a - max a) / temperature, the
first model's lead is the sum of (a - b) exp z."""


class Compared(NamedTuple):
    """For each token. The names are those of the node's outputs."""

    kl: Array
    same_top: Array
    logprobs: Array
    against_logprobs: Array


def reduce_rows(ours: Floats, theirs: Floats, target: int, temperature: float) -> list[list[float]]:
    """The fields of each. The sums have the head's own bits."""
    best, rival = int(ours.argmax()), int(theirs.argmax())
    with np.errstate(all="ignore"):
        total, _, lead = portable_math.all_sums(ours, ours[best], temperature, ours - theirs)
        their_total = portable_math.exp_sum(theirs, theirs[rival], temperature)
    return [
        [ours[best], total, best, ours[target], lead],
        [theirs[rival], their_total, rival, theirs[target], 0],
    ]


def compared(fields: Doubles, temperatures: Doubles) -> Compared:
    """From [tokens, 2, FIELDS]. Equal rows give exactly 0, and rounding gives no less."""
    maxima, sums, best, targets, leads = fields.T
    with np.errstate(all="ignore"):
        logs = portable_math.log(sums)
        lead = leads[0] / sums[0] - (maxima[0] - maxima[1])
        kl = np.maximum(lead / temperatures - (logs[0] - logs[1]), 0)
        ours, theirs = (targets - maxima) / temperatures - logs
    return Compared(kl, best[0] == best[1], ours, theirs)
