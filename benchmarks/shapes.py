"""Inputs whose shape could square the work, each at ten times its size. The model is a tiny one."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.report import HEADER, row
from tests.support import checkpoints, commands, servers
from tests.support.corpora import write

_TARGET, _ROUNDS = 12, 3

_Work = Callable[[], str]  # It gives what became of the input.


def report(matching: str) -> None:
    print(f"\n{HEADER}")
    with tempfile.TemporaryDirectory() as name:
        model = checkpoints.write_llama(Path(name, "model"), num_hidden_layers=1)
        with servers.embedded(model) as server:
            for case, (large, prepare) in _Cases(Path(name), server).all().items():
                if matching in (title := f"{case}: {large:,} against {large // 10:,}"):
                    (first, _), (then, fate) = (_timed(prepare(x)) for x in (large // 10, large))
                    result = f"{then / first:.1f}x the time ({first:.3f} to {then:.3f} s), {fate}"
                    row(title, result, f"{_TARGET}x", then / first <= _TARGET)


def _timed(work: _Work) -> tuple[float, str]:
    seconds = []
    for _ in range(_ROUNDS):
        started, fate = time.perf_counter(), work()
        seconds.append(time.perf_counter() - started)
    return min(seconds), fate


class _Cases:
    def __init__(self, folder: Path, server: servers.Server) -> None:
        self._folder, self._server = folder, server

    def all(self) -> dict[str, tuple[int, Callable[[int], _Work]]]:
        return {
            "Blank lines before JSON Lines": (
                655_360,
                partial(self._blank, "jsonl", b'{"text": "a"}'),
            ),
            "Blank lines before a CSV": (655_360, partial(self._blank, "csv", b"text\na")),
            "Parquet columns, into JSON Lines": (20_000, partial(self._wide, "out.jsonl")),
            "Parquet columns, into a folder": (20_000, partial(self._wide, "out/")),
            "Parquet columns, into a CSV": (20_000, partial(self._wide, "out.csv")),
            "Rows with nested keys of their own": (
                20_000,
                partial(self._keys, "out.parquet", True),
            ),
            "Rows with fields of their own": (20_000, partial(self._keys, "out.jsonl", False)),
            "The same, into a table": (20_000, partial(self._keys, "out.parquet", False)),
            "Documents, and as many `rank_fields`": (10_000, self._rank_fields),
            "Slots in a reranking template": (5_000, self._slots),
        }

    def _blank(self, suffix: str, rows: bytes, count: int) -> _Work:
        return self._command(
            write(self._folder / f"in.{suffix}", b"\n" * count + rows), "out.jsonl"
        )

    def _wide(self, output: str, count: int) -> _Work:
        rows = [{"text": "a"} | {f"c{n}": n for n in range(count)}] * 8
        return self._command(write(self._folder / "in.parquet", rows), output)

    def _keys(self, output: str, is_nested: bool, count: int) -> _Work:
        own = ({f"k{n}": n} for n in range(count))
        rows = [{"text": "a"} | ({"meta": x} if is_nested else x) for x in own]
        return self._command(write(self._folder / "in.jsonl", rows), output)

    def _rank_fields(self, count: int) -> _Work:
        fields = [f"k{n}" for n in range(count)]
        return self._rerank(documents=[{name: "a"} for name in fields], rank_fields=fields)

    def _slots(self, count: int) -> _Work:
        template = "{{ document }}" + "{{ query }}" * count
        return self._rerank(documents=["a"] * 100, template=template)

    def _command(self, file: Path, output: str) -> _Work:
        flags = "--keep-input", "--overwrite", "--url", self._server.url("grpc")
        command = "perplexity", file, "-o", f"{self._folder}/{output}", *flags
        return lambda: "refused" if commands.run(*command)[0] else "scored"

    def _rerank(self, **fields: object) -> _Work:
        post = partial(self._server.post, "/rerank", json={"query": "a", **fields})
        return lambda: "scored" if post().is_success else "refused"
