"""How many tokens a second the server's own work allows on one core, if the model takes no time.

The server is the real one, with `benchmarks/stand_in.py` as its logits node. It is charged all the
processor time of all its threads, and the client none.
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks import processor, stand_in, workloads
from benchmarks.report import HEADER, row
from logitree import Client, Scores
from tests.support import checkpoints, servers

_TARGET = 500_000
_WITH_TARGET = "documents", "endings"
_ROUND_TOKENS = 2 * stand_in.CACHE_TOKENS
_NODE = """\
from benchmarks.stand_in import InstantLogits
from logitree_nodes import triton_model

TritonPythonModel = triton_model(InstantLogits)
"""


def main() -> bool:
    parser = ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rows", type=int, default=256, help="requests in a call (default: 256)")
    parser.add_argument("--repeats", type=int, default=3, help="rounds, of which the best counts")
    arguments = parser.parse_args()
    if min(arguments.rows, arguments.repeats) < 1:
        parser.error("--rows and --repeats must be at least 1")
    print(f"Calls of {arguments.rows} requests, on {processor.NAME}\n\n{HEADER}")
    with _server() as server, Client(server.url("grpc")) as client:
        met = [_report(server, client, workload, arguments) for workload in _workloads()]
    return all(met)


def _report(
    server: servers.Server, client: Client, workload: workloads.Workload, arguments: Namespace
) -> bool:
    requests = _requests(workload)

    def send() -> Scores:
        return client.score_batch(islice(requests, arguments.rows))

    _rate(server, send)  # It fills the cache, so that each later token evicts another.
    rate = max(_rate(server, send) for _ in range(arguments.repeats))
    name = f"Tokens computed in a second of the server's processor time, {workload.name}"
    if workload.name not in _WITH_TARGET:
        print(f"| {name} | {rate:,.0f} | | |", flush=True)
        return True
    row(name, f"{rate:,.0f}", f"{_TARGET:,}", rate >= _TARGET)
    return rate >= _TARGET


@contextmanager
def _server() -> Iterator[servers.Server]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOGITREE_CACHE"] = f"{folder}/cache"
        sizes = {"vocab_size": stand_in.VOCABULARY, "max_position_embeddings": stand_in.CONTEXT}
        model = checkpoints.write_llama(Path(folder, "model"), num_hidden_layers=1, **sizes)
        repository = Path(folder, "repository")
        if (built := servers.logitree("build", model, "--out", repository)).returncode:
            raise RuntimeError(built.stderr)
        (repository / "logits/1/model.py").write_text(_NODE)
        found = os.pathsep.join(sys.path)  # The server must find the stand-in.
        flags = "--model-repository", repository
        with servers.embedded(*flags, env=os.environ | {"PYTHONPATH": found}) as server:
            yield server


def _workloads() -> list[workloads.Workload]:
    """Over the whole vocabulary, or texts would share their first tokens by chance."""
    letters = str.maketrans("0123456789", "abcdefghij")
    words = {f"_{token}".translate(letters): token for token in range(stand_in.VOCABULARY)}
    return workloads.built_in(Tokenizer(WordLevel(words)))


def _requests(workload: workloads.Workload) -> Iterator[dict[str, list[int]]]:
    """The workload again and again, each time with other ids, so that the cache has none."""
    pairs = [tuple(map(np.array, pair)) for pair in workload.pairs()]
    for shift in count():
        for pair in pairs:
            prompt, continuation = (((ids + shift) % stand_in.VOCABULARY).tolist() for ids in pair)
            yield {"prompt_ids": prompt, "continuation_ids": continuation}


def _rate(server: servers.Server, send: Callable[[], Scores]) -> float:
    tokens, started = 0, _processor_seconds(server)
    while tokens < _ROUND_TOKENS:
        tokens += send().stats.tokens_computed
    return tokens / (_processor_seconds(server) - started)


def _processor_seconds(server: servers.Server) -> float:
    return server.metrics()["process_cpu_seconds_total",]


if __name__ == "__main__":
    sys.exit(not main())
