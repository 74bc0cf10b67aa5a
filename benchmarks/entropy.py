"""What entropy, ranks and corrected words cost on documents, against scores alone."""

import sys
import time
from argparse import ArgumentParser
from statistics import median
from typing import Any

from tokenizers import Tokenizer

from benchmarks import processor, workloads
from benchmarks.report import HEADER, row
from logitree import Client
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime.card import TOKENIZER_FILE
from tests.support import servers

_MOST = 0.05
_ASKED: dict[str, dict[str, bool]] = {
    "Scores again, which shows the noise": {},
    "Entropy": {"entropy": True},
    "Ranks": {"ranks": True},
    "Corrected words": {"word_correction": True},
}


def main() -> bool:
    parser = ArgumentParser(prog="python -m benchmarks.entropy", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    folder = built_model(flags.model, Recipe(flags.precision))
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    [(_, ids)] = workloads.built_in(tokenizer)[-1].pairs(1)
    # Encoded again it may have more tokens, and must still fit a context of 1,024.
    text = tokenizer.decode(tokenizer.encode(tokenizer.decode(ids)).ids[:1000])
    request = {"prompt": "", "continuation": text, "cache": False}
    with (
        servers.embedded(flags.model, f"--precision={flags.precision}") as server,
        Client(server.url("grpc")) as client,
    ):
        _seconds(client, request)
        rounds = [
            [_ratio(client, request, x) for x in _ASKED.values()] for _ in range(flags.rounds)
        ]
    print(f"On {processor.NAME}, {flags.model} in {flags.precision}\n\n{HEADER}")
    costs = dict(zip(_ASKED, (median(x) - 1 for x in zip(*rounds, strict=True)), strict=True))
    for name, cost in costs.items():
        row(f"{name}: more time for a document", f"{cost:+.1%}", f"{_MOST:.0%}", cost < _MOST)
    return costs["Entropy"] < _MOST


def _ratio(client: Client, request: dict[str, Any], options: dict[str, bool]) -> float:
    """One right after the other, so that both meet the same noise."""
    return _seconds(client, request | options) / _seconds(client, request)


def _seconds(client: Client, request: dict[str, Any]) -> float:
    started = time.perf_counter()
    [score] = client.score_batch([request])
    if score.over_ctx:
        sys.exit("the document does not fit this model's context")
    return time.perf_counter() - started


if __name__ == "__main__":
    sys.exit(not main())
