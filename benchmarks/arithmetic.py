"""The FLOP that scoring takes. Work that can be skipped earns no credit."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from benchmarks.peers.packing import Pair, packs


@dataclass(frozen=True)
class Work:
    tokens: int
    flops: int


@dataclass(frozen=True)
class Arithmetic:
    layers: int
    per_token: int  # The weight products, of which the last layer has only keys and values.
    per_row: int  # The rest of the last layer, and the head.
    per_key: int  # One token's attention to one key, in one layer.

    @classmethod
    def of_llama(cls, config: dict[str, Any]) -> Self:
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        keys = hidden * hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        rest = hidden * (2 * hidden + 3 * config["intermediate_size"])
        per_token = 2 * (layers * 2 * keys + (layers - 1) * rest)
        return cls(layers, per_token, 2 * (rest + hidden * config["vocab_size"]), 4 * hidden)

    def work(self, pairs: list[Pair], *, sharing: bool) -> Work:
        """Each distinct prefix is computed once or, without sharing, each distinct input."""
        groups = defaultdict(list)
        for prompt, continuation in pairs:
            groups[() if sharing else (*prompt, *continuation[:-1])].append((prompt, continuation))
        trees = [tree for group in groups.values() for tree in packs(group)]
        seen = [position + 1 for tree in trees for position in tree.positions]
        scored = [tree.positions[row] + 1 for tree in trees for row in tree.rows]
        attention = self.per_key * ((self.layers - 1) * sum(seen) + sum(scored))
        return Work(len(seen), len(seen) * self.per_token + len(scored) * self.per_row + attention)
