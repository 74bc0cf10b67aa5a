"""Texts as UINT8 rows, each ended and padded with zeros."""

import numpy as np

from logitree_nodes.runtime.arrays import Array


def to_rows(strings: Array) -> Array:
    texts = strings.ravel().tolist()
    rows = np.zeros((len(texts), max(map(len, texts), default=0) + 1), np.uint8)
    for row, text in zip(rows, texts, strict=True):
        row[: len(text)] = np.frombuffer(text, np.uint8)
    return rows


def from_rows(rows: Array) -> Array:
    """As BYTES [B,1]. A row with no zero is a text whole."""
    return np.array([row.tobytes().partition(b"\0")[0] for row in rows], object).reshape(-1, 1)
