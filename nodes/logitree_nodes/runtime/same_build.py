"""Keeps two models out of one reply, on a host that replaces nodes one by one, as Triton does."""

import numpy as np

from logitree_nodes.runtime.node import BusyError, Setup, Tensors

NAME = "row_fingerprint"


def mark(fingerprint: str, rows: int) -> Tensors:
    """An ensemble's first node hands this to the others."""
    return {NAME: np.full((rows, 1), fingerprint.encode(), object)}


def check(fingerprint: str, tensors: Tensors, name: str = NAME) -> None:
    """A node that stands alone has none."""
    if fingerprint and name in tensors and tensors[name][0, 0] not in (b"", fingerprint.encode()):
        raise BusyError("the model is being replaced, and some of its nodes are not yet loaded")


def outputs_to_check(setup: Setup, callee: str, usual: str) -> list[str]:
    """For a node that calls another. A user may name any model, and an older config has no flag."""
    prefix, dot, _ = setup.folder.parent.name.rpartition(".")
    return ["model_fingerprint"] * (setup.flag("same_build") and callee == prefix + dot + usual)
