"""Two replicas behind real nginx, with the config that is shipped."""

import json
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from logitree import Client, UnavailableError
from tests.support import servers

pytestmark = pytest.mark.deploy


@contextmanager
def cluster(repository, folder):
    with (
        servers.embedded("--model-repository", repository, "--threads=1") as first,
        servers.embedded("--model-repository", repository, "--threads=1") as second,
    ):
        config, ports = (servers.ROOT / "deploy/nginx.conf").read_text(), servers.free_ports(2)
        config = config.replace("/tmp/", f"{folder}/")
        for number, replica in enumerate((first, second), 1):
            config = config.replace(f"replica-{number}:8000", replica.http)
            config = config.replace(f"replica-{number}:8001", replica.grpc)
        for usual, port in zip((8000, 8001), ports, strict=True):
            config = config.replace(f"listen {usual}", f"listen 127.0.0.1:{port}")
        (path := folder / "nginx.conf").write_text(config)
        command = ["nginx", "-c", path, "-e", "stderr", "-g", "daemon off; master_process off;"]
        with servers.running(command) as (process, log):
            servers.wait(process, log, lambda: all(map(servers.listens, ports)))
            yield (
                servers.Server(*(f"127.0.0.1:{port}" for port in ports), process, log),
                first,
                second,
            )


def calls(replica):
    return replica.metrics()["logitree_model_calls_total", "logits"]


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_prefixes_streams_and_a_replica_that_is_killed(repository, server, tmp_path, scheme):
    with cluster(repository, tmp_path) as (proxy, *replicas), Client(proxy.url(scheme)) as client:
        for topic in range(24):
            rows = [{"prompt_ids": [topic] * 80 + [n], "continuation_ids": [1]} for n in range(3)]
            assert [client.score_batch([row]).stats.tokens_computed for row in rows] == [81, 1, 1]
        assert all(map(calls, replicas))
        stream = client.detokenizer()
        assert (
            "".join(stream.push([3 + byte]) for byte in b"one replica") + stream.flush()
            == "one replica"
        )
        pieces = client.generate_stream("Hi", max_tokens=300, logit_bias={2: -99})
        next(pieces)
        assert sum(r.metrics()["logitree_model_calls_active", "generate"] for r in replicas) == 1
        pieces.close()

        rows = [{"key": n, "prompt": f"{n} " * 20, "continuation": " yes"} for n in range(3000)]
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        out = tmp_path / "out.jsonl"
        with subprocess.Popen(
            [servers.LOGITREE, "score", file, "--url", proxy.url(scheme), "-o", out]
        ) as run:
            busy = []
            while not busy:  # Until some rows are written, and a replica has more in hand.
                assert run.poll() is None
                time.sleep(0.01)
                busy = [
                    r
                    for r in replicas
                    if out.exists() and r.metrics()["logitree_queued_tokens", "logits"]
                ]
            busy[0].process.kill()
        assert run.returncode == 0
        assert out.read_text() == servers.logitree("score", file, "--url", server.url()).stdout

        for _ in range(4):  # Callers that do not try again themselves.
            assert proxy.score({"prompt_ids": [1], "continuation_ids": [2]})["results"]
        for replica in replicas:
            replica.process.kill()
            replica.process.wait()
        assert httpx.get(f"{proxy.url()}/v2/health/ready").status_code == 503
        with Client(proxy.url(scheme)) as late, pytest.raises(UnavailableError):
            late.score([1], [2])
