"""Texts and requests that no round has seen before."""

import random
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

_RARE = 0.03  # The share of words that are new, and that a tokenizer must work out.

Row = dict[str, Any]


class Texts:
    def __init__(self, tokenizer_file: Path, source: Path | None = None) -> None:
        self.tokenizer, self._draw = Tokenizer.from_file(str(tokenizer_file)), random.Random(0)
        if source:
            self._words = source.read_text(encoding="utf-8-sig").split()
        else:  # By Zipf's law, since words are remembered. Low ids are the commonest.
            names = sorted(self.tokenizer.get_vocab().items(), key=lambda entry: entry[1])
            words = [name[1:] for name, _ in names if re.fullmatch(r"[Ġ▁][A-Za-z]+", name)]
            weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
            self._words = self._draw.choices(words, cum_weights=weights, k=400_000)

    def text(self, about: int) -> str:
        """Of about so many words, in runs of 20 from the source."""
        draw, words = self._draw, list[str]()
        count = draw.randint(about - about // 3, about + about // 3)
        for start in draw.choices(range(len(self._words) - 20), k=count // 20 + 1):
            words += self._words[start : start + 20]
        for at in draw.sample(range(count), int(_RARE * count + draw.random())):
            words[at] = "".join(draw.choices("etaoinshrdlu", k=7))
        return " ".join(words[:count])

    def last_words(self, count: int) -> list[Row]:
        return [{"prompt": self.text(65), "continuation": f" {self.text(1)}"} for _ in range(count)]

    def few_shot(self, count: int) -> list[Row]:
        shots = "".join(f"{self.text(80)}?\nAnswer: A\n\n" for _ in range(5))
        prompts = (f"{shots}{self.text(60)}?\nAnswer:" for _ in range(count))
        return [{"prompt": prompt, "choices": [" A", " B", " C", " D"]} for prompt in prompts]

    def endings(self, count: int) -> list[Row]:
        return [
            {"prompt": self.text(42), "choices": [f" {self.text(23)}" for _ in range(4)]}
            for _ in range(count)
        ]

    def documents(self, count: int) -> list[Row]:
        return [{"text": self.text(800)} for _ in range(count)]
