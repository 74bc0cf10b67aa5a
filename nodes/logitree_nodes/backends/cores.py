"""How many threads this process can keep busy. ONNX Runtime would take all of the host's cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that it may run on, or its container's CPU quota if that is less."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}
    return min([len(cores), *map(math.ceil, _quotas(root))])


def _core_of(cpu: int, root: Path) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return siblings.read_text() if siblings.exists() else str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """Of its control group and those above. A container sees its own group at the top."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(name.lstrip("/"))
        for level in group, *group.parents:
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
