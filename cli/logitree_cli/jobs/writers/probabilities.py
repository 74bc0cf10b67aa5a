"""A table's column for each label's probability. Only all its rows can say how to name them."""

from collections.abc import Iterable, Sequence
from typing import Any

LABELS = "\0labels"
"""The field in which a row that waits for its table names its probabilities."""

MOST_LABELS = 1000

_LONGEST_NAME = 100


class Probabilities:
    """`p_LABEL` if all the rows have the same labels, in any order, and else `p_1`, `p_2`."""

    def __init__(self, of_each_row: Iterable[Sequence[str]]) -> None:
        first, most, are_same = None, 0, True
        for labels in of_each_row:
            first, most = first or labels, max(most, len(labels))
            are_same = are_same and sorted(labels) == sorted(first)
        self._by_label = _names(first) if first and are_same else {}
        self._names = [*self._by_label.values()] or [f"p_{n}" for n in range(1, most + 1)]

    def spread(self, row: dict[str, Any]) -> dict[str, Any]:
        """With the new columns after `probabilities`."""
        labels, spread = row.pop(LABELS, None), dict[str, Any]()
        if labels is None:
            return row
        for name, value in row.items():
            while name in self._names or name in spread:
                name = f"input_{name}"
            spread[name] = value
            if name == "probabilities":
                names = [self._by_label[x] for x in labels] if self._by_label else self._names
                spread |= dict.fromkeys(self._names) | dict(zip(names, value, strict=False))
        return spread


def _names(labels: Sequence[str]) -> dict[str, str]:
    """None, if they would not tell the labels apart, or are whole answers."""
    for texts in [label.strip() for label in labels], labels:
        if len(set(texts)) == len(labels) and max(map(len, texts)) <= _LONGEST_NAME:
            return {label: f"p_{text}" for label, text in zip(labels, texts, strict=True)}
    return {}
