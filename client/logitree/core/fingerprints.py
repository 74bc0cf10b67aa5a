"""Asks replies for their model's fingerprint, and keeps those of two models apart."""

import time
from collections.abc import Sequence

from logitree.core.errors import InvalidRequestError, UnavailableError
from logitree.core.host import Infer, Tensors
from logitree.core.results import Stats

FINGERPRINT = "model_fingerprint"

_PATIENCE = 60  # Seconds until a model that lacked the output is asked again. It may be rebuilt.


class TwoModelsError(UnavailableError):
    """The calls of one reply were answered by different models."""


def lenient(infer: Infer) -> Infer:
    """Does without the fingerprint where a config has no such output, as in formats 1 to 3."""
    lacking_until: dict[str, float] = {}

    async def call(model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        others = [name for name in outputs if name != FINGERPRINT]
        if FINGERPRINT not in outputs or time.monotonic() < lacking_until.get(model, 0):
            return await infer(model, inputs, others)
        try:
            return await infer(model, inputs, outputs)
        except InvalidRequestError as error:
            if f"output '{FINGERPRINT}'" not in str(error):  # As both hosts word it.
                raise
        lacking_until[model] = time.monotonic() + _PATIENCE
        return await infer(model, inputs, others)

    return call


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
