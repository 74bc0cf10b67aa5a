import os

import pytest

from logitree_nodes.backends.cores import usable_cores

V1 = "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 6),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 6),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 6),
        ("0::/pod/a:b\n", {"pod/cpu.max": "100000 50000", "pod/a:b/cpu.max": "max 100000"}, 2),
        (V1, v1("cpu,cpuacct", 400000), 4),
        (V1, v1("cpu,cpuacct", -1) | v1("cpu,cpuacct/docker/a", 200000), 2),
    ],
)
def test_physical_cores_that_may_be_used_within_a_quota(
    tmp_path, monkeypatch, groups, files, expected
):
    """Of 8 cores with two threads each, this process may use 6."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(6), 8, 9}, raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for cpu in range(16):
        siblings = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        tree[siblings] = f"{cpu % 8},{cpu % 8 + 8}\n"
    for name, text in (tree | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected
