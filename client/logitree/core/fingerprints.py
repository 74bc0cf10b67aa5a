"""Keeps the replies of two models apart."""

from collections.abc import Sequence

from logitree.core.errors import UnavailableError
from logitree.core.results import Stats

FINGERPRINT = "model_fingerprint"
"""A host leaves this output out where a config lacks it, as in formats 1 to 3."""


class TwoModelsError(UnavailableError):
    """The calls of one reply were answered by different models."""


def of_one_model(parts: Sequence[Stats]) -> Stats:
    """Their sum. A server may restart between two calls, and replicas may differ."""
    first, *others = dict.fromkeys(part.model_fingerprint for part in parts) or [""]
    if others:
        raise TwoModelsError(
            f"two models answered, with the fingerprints {first or '(none)'} and "
            f"{others[0] or '(none)'}: "
            "try again once a swap is over, and every replica serves the same one"
        )
    return sum(parts, Stats())
