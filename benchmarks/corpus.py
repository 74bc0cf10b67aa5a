"""How fast `logitree perplexity FOLDER -o FOLDER` is, and whether its memory grows.

Each run is a process of its own, on shards in gzip, zstd and Parquet, and writes every row with its
text. Its time leaves out that of a second run, which loads the model and finds nothing to do.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from benchmarks import processor, workloads
from benchmarks.report import HEADER, row
from benchmarks.subject import Subject
from logitree import Client
from tests.support import checkpoints, corpora, servers

_SUFFIXES = ".jsonl.gz", ".jsonl.zst", ".parquet"
_SHARD_BYTES = 33_400_000
_CACHE_MB = 64  # So that it is soon full, as it is for all but the first seconds of a real job.
_LEAST_SHARE, _LEAST_RATE, _MOST_GROWTH = 0.9, 1_000_000, 1.1
_WITH_STAND_IN = """\
import sys
from benchmarks.stand_in import InstantLogits
from logitree_cli.main import main
from logitree_nodes import logits
logits.Logits = InstantLogits
sys.exit(main())
"""

Text = Callable[[], str]


class Run(NamedTuple):
    rate: float  # Tokens a second.
    processor_rate: float
    peak: int  # Bytes.


def main() -> bool:
    parser = ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["share", "stand-in"])
    parser.add_argument("--text", type=Path, help="to draw sentences from (default: random words)")
    about = "the share of words that are new, and that the tokenizer must work out (default: 0.03)"
    parser.add_argument("--rare", type=float, default=0.03, help=about)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--repeats", type=int, default=5, help="of share; the median counts")
    flags = parser.parse_args()
    print(f"On {processor.NAME}\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject("cpu", Path(folder), wide=False)
        text = _texts(subject, flags.text, flags.rare)
        parts = {"share": _share, "stand-in": _stand_in}
        return all([parts[name](subject, text, flags) for name in flags.only or parts])  # noqa: C419


def _share(subject: Subject, text: Text, flags: Namespace) -> bool:
    """Against the benchmark's documents, which a server gets as ids."""
    pairs = workloads.built_in(subject.tokenizer)[-1].pairs()
    requests = [{"prompt_ids": p, "continuation_ids": c} for p, c in pairs]
    for at, suffix in enumerate(_SUFFIXES):
        long = (subject.tokenizer.encode(text() + text() + text()).ids for _ in pairs)
        rows = [{"text": subject.tokenizer.decode(ids[: len(pairs[0][1])])} for ids in long]
        corpora.write(subject.scratch / f"few/{at}{suffix}", rows)
    rounds, cache = [], f"--cache-mb={_CACHE_MB}"
    with servers.embedded(subject.folder, cache) as server, Client(server.url("grpc")) as client:
        client.score_batch(requests)
        for repeat in range(flags.repeats):  # One right after the other, to meet the same noise.
            started, tokens = time.perf_counter(), 0
            for suffix in _SUFFIXES:
                salted = [x | {"cache_salt": f"{repeat}{suffix}"} for x in requests]
                tokens += client.score_batch(salted).stats.tokens_computed
            theirs = tokens / (time.perf_counter() - started)
            ours = _run([servers.LOGITREE], subject.scratch / "few", subject.folder, cache).rate
            rounds.append((ours / theirs, ours))
    share, ours = median_low(rounds)
    spread = f"{min(rounds)[0]:.0%} to {max(rounds)[0]:.0%}"
    result, met = f"{share:.0%} ({spread}), at {ours:,.0f} tokens a second", share >= _LEAST_SHARE
    row(f"A corpus against the documents, {subject.name}", result, f"{_LEAST_SHARE:.0%}", met)
    return met


def _stand_in(subject: Subject, text: Text, flags: Namespace) -> bool:
    sizes = {"vocab_size": subject.tokenizer.get_vocab_size(), "max_position_embeddings": 8192}
    model = checkpoints.write_llama(subject.scratch / "tiny", num_hidden_layers=1, **sizes)
    for path in subject.folder.glob("tokenizer*.json"):
        shutil.copyfile(path, model / path.name)
    runs = []
    for megabytes in flags.megabytes:
        _fill(corpus := subject.scratch / "many", text, megabytes * 10**6)
        runs.append(run := _run([sys.executable, "-c", _WITH_STAND_IN], corpus, model))
        result = f"{run.rate:,.0f}, or {run.processor_rate:,.0f} for each busy core"
        name = f"Tokens a second if the model takes no time, on {megabytes} MB"
        row(name, result, f"{_LEAST_RATE:,}", run.rate >= _LEAST_RATE)
    growth, peaks = runs[-1].peak / runs[0].peak, " and ".join(f"{x.peak / 1e6:.0f}" for x in runs)
    row("Peak memory", f"{peaks} MB: {growth:.2f}x", f"{_MOST_GROWTH}x", growth <= _MOST_GROWTH)
    return growth <= _MOST_GROWTH and all(run.rate >= _LEAST_RATE for run in runs)


def _texts(subject: Subject, path: Path | None, rare: float) -> Text:
    """Documents of 1,000 to 8,000 characters, of which no two start alike."""
    draw = random.Random(0)
    if path:
        pieces = re.findall(r"[^.]+\.", path.read_text(encoding="utf-8-sig"))
    else:  # By Zipf's law, since a tokenizer remembers words. Low ids are the commonest.
        words = [subject.tokenizer.decode([x]) for x in range(subject.tokenizer.get_vocab_size())]
        words = [word for word in words if re.fullmatch(r" [A-Za-z]+", word)]
        weights = [1 / rank for rank in range(1, len(words) + 1)]
        drawn = draw.choices(words, weights, k=400_000)
        pieces = ["".join(drawn[at : at + 20]) + "." for at in range(0, len(drawn), 20)]
    usual = sum(map(len, pieces)) / len(pieces)

    def text() -> str:
        words = "".join(draw.choices(pieces, k=1 + int(draw.randint(1000, 8000) / usual))).split(
            " "
        )
        for at in [0, *draw.sample(range(len(words)), round(rare * len(words)))]:
            words[at] = "".join(draw.choices("etaoinshrdlu", k=7))
        return " ".join(words)

    return text


def _fill(folder: Path, text: Text, size: int) -> None:
    """Beyond three, shards are links to those. Each is far larger than any cache."""

    def rows(left: int) -> Iterator[dict[str, object]]:
        while left > 0:
            yield {"id": f"doc-{left}", "text": (own := text()), "meta": {"words": own.count(" ")}}
            left -= len(own.encode())

    count = max(round(size / _SHARD_BYTES / len(_SUFFIXES)), 1) * len(_SUFFIXES)
    shutil.rmtree(folder, ignore_errors=True)
    for at in range(count):
        path = folder / f"{at:03}{_SUFFIXES[kind := at % len(_SUFFIXES)]}"
        if at == kind:
            corpora.write(path, list(rows(size // count)))
        else:
            path.hardlink_to(path.with_name(f"{kind:03}{_SUFFIXES[kind]}"))


def _run(program: list[str], corpus: Path, model: Path, *flags: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        command = [*program, "perplexity", corpus, "-o", f"{folder}/out", "--keep-input", *flags]
        command += ["--model", model, "--summary", summary := Path(folder, "summary.json")]
        _measured([*program, "perplexity", "--text", "Hi", "--model", model])  # It builds.
        (seconds, busy, peak), (idle, idle_busy, _) = _measured(command), _measured(command)
        tokens = json.loads(summary.read_text())["stats"]["tokens_computed"]
    return Run(tokens / (seconds - idle), tokens / (busy - idle_busy), peak)


def _measured(command: list[str | Path]) -> tuple[float, float, int]:
    """Its seconds, its processor's seconds, and its peak memory."""
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        # Not wait4's peak, which counts this process's memory too.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(x) << 10 for x in re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.05)
        process.returncode, usage = ended[1:]
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


if __name__ == "__main__":
    sys.exit(not main())
