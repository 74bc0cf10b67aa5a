"""Workloads, as pairs of id lists, so that every contender scores the same tokens."""

import random
from collections.abc import Callable
from itertools import islice
from math import ceil
from os.path import commonprefix
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
from tokenizers import Tokenizer

from benchmarks.peers.packing import Pair
from logitree import InvalidRequestError
from logitree_cli.jobs.readers import read_rows
from logitree_cli.jobs.readers.rows import Reading

BUILT_IN = ["few-shot", "endings", "documents"]

_WINDOW = 1024
_READING = Reading(required=[], known=frozenset(), text_field="")


class Workload:
    def __init__(self, name: str, items: list[list[Pair]]) -> None:
        """An item is one prompt with each of its continuations."""
        lengths = [sum(len(p + c) for p, c in item) for item in items]
        usual = median(lengths)
        # The usual lengths come first, so that the first items stand for all, and pad as little.
        order = sorted(range(len(items)), key=lambda at: abs(lengths[at] - usual))
        self.name, self.items = name, [items[at] for at in order]

    def pairs(self, items: int | None = None) -> list[Pair]:
        return [pair for item in self.items[:items] for pair in item]

    def first(self, enough: Callable[[list[Pair]], bool]) -> list[Pair]:
        """The pairs of the fewest first items that are enough, or of all."""
        counts = range(1, len(self.items))
        return self.pairs(next((count for count in counts if enough(self.pairs(count))), None))


def built_in(tokenizer: Tokenizer, scale: float = 1) -> list[Workload]:
    """Random words: the time depends on the shapes, and not on what is said."""
    draw = random.Random(0)
    words = sorted(token for name, token in tokenizer.get_vocab().items() if name[1:].isalpha())

    def text(about: int, spread: int = 0) -> list[int]:
        return draw.choices(words, k=about + draw.randint(-spread, spread))

    prefix, options = text(530), [text(1) for _ in range(4)]
    questions = [prefix + text(80, 30) for _ in range(64)]
    prompts = [text(50, 20) for _ in range(40)]
    items = (
        [[(question, option) for option in options] for question in questions],
        [[(prompt, text(27, 12)) for _ in range(4)] for prompt in prompts],
        [[([0], text(_WINDOW))] for _ in range(4)],
    )
    return [
        Workload(name, own[: ceil(scale * len(own))])
        for name, own in zip(BUILT_IN, items, strict=True)
    ]


def read(path: Path, tokenizer: Tokenizer, rows: int | None) -> Workload:
    """Text is scored in windows. A row has ids, or a `prompt` with `continuation` or `choices`."""
    if path.suffix.lower() == ".txt":
        ids = tokenizer.encode(path.read_text(encoding="utf-8-sig")).ids
        items = [[([0], ids[at : at + _WINDOW])] for at in range(0, len(ids), _WINDOW)[:rows]]
    else:
        items = []
        try:
            for place, fields, *_ in islice(read_rows(path.open("rb"), ".jsonl", _READING), rows):
                try:
                    items.append(_item(msgspec.json.decode(msgspec.json.encode(fields)), tokenizer))
                except (KeyError, TypeError) as error:
                    raise ValueError(f"{path}: {place} is not a request: {error}") from None
        except InvalidRequestError as error:
            raise ValueError(f"{path}: {error}") from None
    if not items:
        raise ValueError(f"{path} is empty")
    return Workload(path.stem, items)


def _item(row: dict[str, Any], tokenizer: Tokenizer) -> list[Pair]:
    if "prompt_ids" in row:
        return [(row["prompt_ids"], row["continuation_ids"])]
    prompt, pairs = tokenizer.encode(row["prompt"]).ids, []
    for continuation in row.get("choices") or [row["continuation"]]:
        ids = tokenizer.encode(row["prompt"] + continuation).ids
        join = len(commonprefix([prompt, ids[:-1]]))
        pairs.append((ids[:join] or [0], ids[join:]))
    return pairs
