"""A real Ray cluster of two nodes, with one core each, on loopback."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from logitree_cli.options import DEFAULT_MODEL
from tests.support import commands, corpora, pages, servers
from tests.support.corpora import documents, write

pytestmark = pytest.mark.corpus

NAMES = [f"{n}{suffix}" for n in range(3) for suffix in (".jsonl.gz", ".jsonl.zst", ".parquet")]


NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 1 << 27}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Without this file, Ray asks the clouds' metadata services where it is.
    (home := tmp_path_factory.mktemp("home")).joinpath("ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, **NODE)
            cluster.add_node(**NODE)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def address(cluster):
    return cluster.address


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
        rows = [*documents(2000, 2000 * at, words=20), {"id": -1, "text": None}]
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
        assert "Rows scored: 18000," in log.read_text() and "skipped: 9," in log.read_text()

    assert corpora.shards(out) == corpora.shards(alone) and not list(out.rglob("*.draft"))
    ids = [row["id"] for name in NAMES for row in corpora.read(out / name)]
    assert ids == sorted(set(ids)) and 0 < len(ids) < 18000


def test_a_slow_shard_and_nodes_that_fail_hold_up_no_job(cluster, llama, tmp_path, monkeypatch):
    """The second node can load no model. It is replaced by one that can, and that one too."""
    rows = documents(1000, words=20)
    for n in range(200):
        write(tmp_path / f"in/{n}.jsonl", rows)
    cluster.remove_node(*cluster.worker_nodes)
    with monkeypatch.context() as broken:
        broken.setenv("LOGITREE_CACHE", "/dev/null/cache")
        node = cluster.add_node(**NODE)
    command = [servers.LOGITREE, "perplexity", tmp_path / "in", "--model", llama, "--cache-mb=8"]
    command += ["-o", out := tmp_path / "out", "--ray", cluster.address]
    impatient = os.environ | {"RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S": "0.2"}
    with servers.running(command, env=impatient) as (driver, log):
        servers.wait(driver, log, lambda: "An actor cannot start" in log.read_text())
        for _ in range(2):
            cluster.remove_node(node)
            node = cluster.add_node(**NODE)
            servers.wait(driver, log, lambda: len(writers(out)) == 2)
        assert "Traceback" not in log.read_text()


def test_a_model_that_no_node_can_load(address, tmp_path):
    command = "perplexity", write(tmp_path / "a.jsonl", documents(1)), "-o", f"{tmp_path}/out/"
    ended = servers.logitree(*command, "--model", tmp_path / "x.onnx", "--ray", address)
    assert ended.returncode == 1 and ended.stderr.endswith("x.onnx is missing\n")


def test_the_manual_s_own_pipeline(address, llama):
    import ray

    blocks = pages.blocks(servers.ROOT / "docs/corpora.md")
    [program] = (text for language, text, _ in blocks if language == "python ray")
    with ray.init(address):
        exec(program.replace(DEFAULT_MODEL, str(llama)).replace("print(", "rows = ("), names := {})
    found = {row["body"]: row["perplexity"] for row in names["rows"]}
    assert len(found) == 2
    assert found == pytest.approx({text: corpora.perplexity(llama, text) for text in found}, 1e-4)
