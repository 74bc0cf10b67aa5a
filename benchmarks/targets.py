"""The ratios of one run on a CPU, against their targets."""

from typing import Any

from benchmarks import processor
from benchmarks.release import Release
from benchmarks.report import verdict
from benchmarks.workloads import BUILT_IN

_PEER = "the fastest peer"
_OVER_RELEASE, _INT16_OVER_RELEASE, _OVER_PEER = (1.25, 1.25, 1.25), (1.9, 2, 1.9), (3, 1.5, 1.2)


def report(results: list[dict[str, Any]], release: Release | None) -> None:
    """A file's workload has no target, and a row whose contenders did not run is left out."""
    earlier, vnni = release and release.title, processor.HAS_VNNI
    print(
        f"| {'with' if vnni else 'without'} VNNI | {' | '.join(r['workload'] for r in results)} |"
    )
    print("|---" * (len(results) + 1) + "|")
    for ours, other, targets in (
        ("logitree float32", earlier, _OVER_RELEASE),
        ("logitree int16", earlier, _INT16_OVER_RELEASE if vnni else ()),
        ("logitree float32", _PEER, () if vnni else _OVER_PEER),
        ("logitree int16", _PEER, _OVER_PEER if vnni else ()),
        ("logitree int16", "logitree float32", ()),
    ):
        by_name = dict(zip(BUILT_IN, targets, strict=False))
        cells = [_cell(r["contenders"], ours, other, by_name.get(r["workload"])) for r in results]
        if all(cells):
            print(f"| {ours}, against {other} | {' | '.join(cells)} |")


def _cell(runs: dict[str, Any], ours: str, other: str | None, target: float | None) -> str:
    peers = [name for name in runs if not name.startswith("logitree")]
    rival = min(peers, key=lambda n: runs[n]["seconds"], default=None) if other == _PEER else other
    if ours not in runs or rival not in runs:
        return ""
    ratio = runs[rival]["seconds"] / runs[ours]["seconds"]
    cell = f"{ratio:.2f}x" + (f" ({rival})" if other == _PEER else "")
    return f"{cell}, target {target}x: {verdict(ratio >= target)}" if target else cell
