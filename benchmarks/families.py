"""What experts and recurrent layers cost on a CPU, in a few layers of real models' shapes.

The weights are random and in bfloat16. The vocabulary is tiny, so that the head hides nothing.
"""

import os
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from benchmarks import processor, workloads
from benchmarks.gpu import checkpoints
from benchmarks.peers.packing import Pair, packs
from benchmarks.report import HEADER, row
from logitree import Client
from tests.support import servers

_LEAST_SHARE, _MOST_TOKENS = 0.7, 1.2
_SMALL = {"vocab_size": 1024, "max_position_embeddings": 4096, "tie_word_embeddings": False}
_DENSE = _SMALL | {  # Qwen3-30B-A3B's layer, with one MLP as wide as its eight chosen experts.
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "intermediate_size": 8 * 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_SPARSE = _DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_RECURRENT = _SMALL | {  # A sixth of Qwen3.5-0.8B, which gets a sixth of the default cache.
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def main() -> bool:
    parser = ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--precision", default="float32", choices=["float32", "int16"])
    precision = f"--precision={parser.parse_args().precision}"
    work = {x.name: x for x in workloads.built_in(checkpoints.tokenizer())}
    print(f"On {processor.NAME}\n\n{HEADER}")
    with _serving(_DENSE, precision) as dense, _serving(_SPARSE, precision) as sparse:
        met = [_compare(dense, sparse, name, each.pairs()) for name, each in work.items()]
    with _serving(_RECURRENT, precision, "--cache-mb=170") as client:
        pairs = work["few-shot"].pairs()
        met.append(_count(client, "in one call", [pairs]))
        met.append(
            _count(client, "a question a call", [pairs[x : x + 4] for x in range(0, len(pairs), 4)])
        )
    return all(met)


def _compare(dense: Client, sparse: Client, workload: str, pairs: list[Pair]) -> bool:
    """They take turns, so that both meet the same noise, and each one's best round counts."""
    rounds = [[_seconds(client, pairs) for client in (dense, sparse)] for _ in range(3)]
    fast, slow = map(min, zip(*rounds, strict=True))
    name = f"The rate with experts, against a dense model of the active weights, {workload}"
    row(name, f"{fast / slow:.0%}", f"{_LEAST_SHARE:.0%}", met := fast / slow >= _LEAST_SHARE)
    return met


def _count(client: Client, how: str, calls: list[list[Pair]]) -> bool:
    salt, everything = uuid4().hex, [pair for call in calls for pair in call]
    computed = sum(_score(client, call, salt) for call in calls)
    share = computed / sum(len(tree.positions) for tree in packs(everything))
    name = f"Tokens that a recurrent model computes, against the distinct ones, few-shot {how}"
    row(name, f"{share:.2f}x", f"{_MOST_TOKENS}x", share <= _MOST_TOKENS)
    return share <= _MOST_TOKENS


def _seconds(client: Client, pairs: list[Pair]) -> float:
    started = time.perf_counter()
    _score(client, pairs, uuid4().hex)
    return time.perf_counter() - started


def _score(client: Client, pairs: list[Pair], salt: str) -> int:
    requests = [{"prompt_ids": x, "continuation_ids": y, "cache_salt": salt} for x, y in pairs]
    return client.score_batch(requests).stats.tokens_computed


@contextmanager
def _serving(config: dict[str, Any], *flags: str) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write(config, model := Path(folder, "model"))
        env = os.environ | {"LOGITREE_CACHE": f"{folder}/cache"}
        with (
            servers.embedded(model, "--device=cpu", *flags, env=env) as server,
            Client(server.url("grpc")) as client,
        ):
            yield client


if __name__ == "__main__":
    sys.exit(not main())
