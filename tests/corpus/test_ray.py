"""A real Ray cluster of two nodes, with one core each, on loopback."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from logitree import RayScorer
from tests.support import commands, corpora, servers
from tests.support.corpora import documents, write

pytestmark = pytest.mark.corpus

NAMES = [f"{n}{suffix}" for n in range(3) for suffix in (".jsonl.gz", ".jsonl.zst", ".parquet")]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    # Without this file, Ray asks the clouds' metadata services where it is.
    (home := tmp_path_factory.mktemp("home")).joinpath("ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        from ray.cluster_utils import Cluster

        cluster, node = Cluster(), {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 1 << 27}
        try:
            cluster.add_node(include_dashboard=False, **node)
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


def writers(folder):
    """The processes that are in the middle of one of this folder's shards, each with its draft."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for file in map(Path.readlink, (process / "fd").iterdir()):
                if file.parent == folder and file.suffix == ".draft":
                    found[int(process.name)] = file
    return found


def kill_a_writer(folder):
    """True if it left its shard unfinished."""
    for process, draft in writers(folder).items():
        os.kill(process, signal.SIGKILL)
        time.sleep(0.1)
        return draft.exists()
    return False


def test_the_output_has_a_single_process_s_bits_whatever_is_killed(address, llama, tmp_path):
    for at, name in enumerate(NAMES):
        rows = [*documents(700, 700 * at, words=20), {"id": -1, "text": None}]
        write(tmp_path / "in" / name, rows)
    command = ["perplexity", tmp_path / "in", "--model", llama, "--keep-input", "--on-error=skip"]
    command += ["--max-perplexity", corpora.perplexity(llama, "the fox is Paris"), "--cache-mb=8"]
    assert commands.run(*command, "-o", alone := tmp_path / "alone", "--threads=1")[0] == 0
    command = [
        servers.LOGITREE,
        *map(str, command),
        "-o",
        out := tmp_path / "out",
        "--ray",
        address,
    ]

    with servers.running(command) as (driver, log):
        servers.wait(driver, log, lambda: len(writers(out)) == 2)  # One on each node.
        servers.wait(driver, log, lambda: corpora.shards(out))
        driver.kill()
    assert 0 < len(corpora.shards(out)) < len(NAMES)

    with servers.running(command) as (driver, log):
        servers.wait(driver, log, lambda: "Shard " in log.read_text())
        servers.wait(driver, log, lambda: kill_a_writer(out))
        assert driver.wait(200) == 0, log.read_text()
        assert "Rows scored: 6300," in log.read_text() and "skipped: 9," in log.read_text()

    assert corpora.shards(out) == corpora.shards(alone) and not list(out.rglob("*.draft"))
    ids = [row["id"] for name in NAMES for row in corpora.read(out / name)]
    assert ids == sorted(set(ids)) and 0 < len(ids) < 6300


def test_the_class_in_a_user_s_own_pipeline(address, llama):
    import ray

    rows = [{"body": row["text"], "perplexity": row["id"]} for row in documents(6)]
    with ray.init(address):
        scored = ray.data.from_items(rows, override_num_blocks=1).map_batches(
            RayScorer,
            fn_constructor_args=[llama],
            fn_constructor_kwargs={"columns": {"text": "body"}, "cache_mb": 8},
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=1,
        )
        found = {row["input_perplexity"]: row["perplexity"] for row in scored.take_all()}
    expected = {row["perplexity"]: corpora.perplexity(llama, row["body"]) for row in rows}
    assert found == pytest.approx(expected, rel=1e-4)
