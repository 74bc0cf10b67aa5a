"""Texts as UINT8 rows, each ended and padded with zeros."""

import numpy as np

from logitree_nodes.runtime.arrays import Array


def to_rows(strings: Array) -> Array:
    texts = strings.ravel().tolist()
    width = max(map(len, texts), default=0) + 1
    return np.array(texts, f"S{width}").view(np.uint8).reshape(-1, width)


def from_rows(rows: Array) -> Array:
    """As BYTES [B,1]. A row with no zero is a text whole."""
    return np.array([row.tobytes().partition(b"\0")[0] for row in rows], object).reshape(-1, 1)
