"""Runs the soak, and holds its figures against their targets."""

import argparse
import asyncio
import math
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import soak
from benchmarks.report import HEADER, row
from benchmarks.soak.callers import Callers
from benchmarks.soak.cluster import Cluster, build_models
from logitree_cli.commands.flags import values

_KILL_AT = 0.1  # Early, so that the new process has a past by the time that memory is compared.
_Check = tuple[str, str, str, object]


class _Soak:
    def __init__(self, arguments: argparse.Namespace, callers: Callers, cluster: Cluster) -> None:
        self._arguments, self._callers, self._cluster = arguments, callers, cluster
        self._memory: list[tuple[float, dict[str, float]]] = []
        self._began = time.monotonic()

    def _progress(self) -> float:
        by_time = (time.monotonic() - self._began) / self._arguments.seconds
        return float(max(self._callers.counts["requests"] / self._arguments.requests, by_time))

    def _is_over(self) -> bool:
        return self._progress() >= 1

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for number in range(self._arguments.clients):
                group.create_task(self._callers.call(self._cluster.proxy, number, self._is_over))
            group.create_task(self._operate())
            await self._watch()
        counts, seconds = self._callers.counts, time.monotonic() - self._began
        print(f"{counts['requests']:,} requests in {counts['calls']:,} calls, in {seconds:.0f} s")
        print(f"{dict(+counts)}\n")

    async def _operate(self) -> None:
        swaps = self._arguments.swaps
        events = [((n + 0.5) / swaps, self._swap) for n in range(swaps)] + [(_KILL_AT, self._kill)]
        for moment, act in sorted(events, key=lambda event: event[0]):
            while self._progress() < moment:
                await asyncio.sleep(0.05)
            if not self._is_over():
                await act()

    async def _swap(self) -> None:
        await asyncio.to_thread(self._cluster.swap)

    async def _kill(self) -> None:
        self._callers.killed_at = time.monotonic()
        await asyncio.to_thread(self._cluster.kill)
        await asyncio.to_thread(self._cluster.restart)

    async def _watch(self) -> None:
        told = 0
        while (progress := self._progress()) < 1:
            self._memory.append((progress, megabytes := self._cluster.megabytes()))
            if (tenth := int(progress * 10)) > told:
                told, seconds = tenth, time.monotonic() - self._began
                sizes = ", ".join(f"{name} {size:.0f} MB" for name, size in megabytes.items())
                print(f"{tenth}0% in {seconds:.0f} s: {sizes}", file=sys.stderr)
            await asyncio.sleep(0.2)

    def checks(self) -> list[_Check]:
        counts, cluster = self._callers.counts, self._cluster
        errors = {
            status: count
            for status, count in cluster.statuses().items()
            if status.startswith(("5", "INTERNAL", "UNKNOWN", "UNAVAILABLE"))
        }
        metrics = [replica.metrics() for replica in cluster.replicas]
        busy = ("_active", "queued_tokens")
        left = sum(n for own in metrics for key, n in own.items() if key[0].endswith(busy))
        served = sum(n for key, n in metrics[1].items() if key[0].endswith("request_seconds_count"))
        wanted, back = self._arguments.swaps, self._callers.killed_at > 0 and served > 100
        swapped = cluster.swaps == wanted and counts["model 1"] and counts["model 2"]
        again = counts["sent again"]
        changed = f"{counts['changed']} of {counts['good']:,}"
        return [
            ("Swaps on each replica", f"{cluster.swaps}", f"{wanted}", swapped),
            ("Calls to the killed replica once it is back", f"{served:,.0f}", "over 100", back),
            ("Server errors at the replicas", f"{errors or 0}", "0", not errors),
            (
                "Calls that our client sent again, but for the kill or a reset",
                f"{again}",
                "0",
                not again,
            ),
            (
                "Calls that failed, or got a wrong status",
                f"{counts['failed']}",
                "0",
                not counts["failed"],
            ),
            ("Replies with a changed bit", changed, "0", counts["good"] and not counts["changed"]),
            ("Work left once all have gone", f"{left:.0f}", "0", not left),
            *map(self._flatness, cluster.megabytes()),
        ]

    def _flatness(self, name: str) -> _Check:
        early, late = (
            median([own[name] for at, own in self._memory if start <= at < start + 0.2] or [0])
            for start in (0.2, 0.8)
        )
        measure = f"Memory of {name}, in the second and the last fifth"
        return measure, f"{early:.0f} and {late:.0f} MB", "within 10%", 0 < late < 1.1 * early


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make soak", description=soak.__doc__)
    for flag, default, about in (
        ("--requests", 1_000_000, "each row of a batch is one"),
        ("--rows", 16, "in each batch; with 1, each request is a call of its own"),
        ("--clients", 100, "callers"),
        ("--swaps", 20, "on each replica"),
    ):
        parser.add_argument(flag, type=values.positive, default=default, help=about)
    parser.add_argument("--seconds", type=values.seconds, default=math.inf, help="to stop sooner")
    return parser.parse_args()


def main() -> bool:
    arguments = _parse()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["LOGITREE_CACHE"] = f"{folder}/cache"
        callers, models = Callers(arguments.rows), build_models(Path(folder))
        for model in models:
            asyncio.run(callers.learn(model))
        stack.enter_context(callers.counting_retries())
        uvloop.run((run := _Soak(arguments, callers, Cluster(models, Path(folder), stack))).run())
        time.sleep(2)
        checks = run.checks()
    print(HEADER)
    for name, result, target, met in checks:
        row(name, result, target, bool(met))
    return all(met for *_, met in checks)


if __name__ == "__main__":
    sys.exit(not main())
