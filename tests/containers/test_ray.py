import subprocess
from contextlib import ExitStack

import pytest

from tests.containers.stack import NAME, build, docker, until
from tests.support import commands, corpora, servers

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1500)]

# Without that file, Ray asks the clouds' metadata services where it is.
START = """echo {} >~/ray_bootstrap_config.yaml
exec ray start --block --num-cpus=1 --object-store-memory=134217728 --disable-usage-stats "$@"
"""


def test_a_corpus_has_one_process_s_bytes_when_a_container_is_lost(bases, models, tmp_path):
    for at in range(12):
        corpora.write(tmp_path / f"in/{at}.jsonl.gz", corpora.documents(2000, 2000 * at, words=20))
    flags = "--cache-mb=8", "--keep-input", "--threads=1"
    alone, out = tmp_path / "alone", tmp_path / "out"
    assert not commands.run(
        "perplexity", tmp_path / "in", "--model", models / "llama", *flags, "-o", alone
    )[0]
    subprocess.run(["chmod", "-R", "a+rwX", tmp_path], check=True)

    image = build("ray", bases, KIND="cpu", EXTRAS="ray")
    with ExitStack() as stack:
        docker("network", "create", "--internal", network := f"{NAME}-ray")
        stack.callback(docker, "network", "rm", network)
        head, worker = f"{NAME}-head", f"{NAME}-worker"
        roles = {head: ["--head", "--include-dashboard=false"], worker: [f"--address={head}:6379"]}
        for name, role in roles.items():
            stack.callback(docker, "rm", "--force", "--volumes", name)
            own = "--detach", "--init", f"--name={name}", f"--network={network}", "--shm-size=1g"
            own += "--env=RAY_AUTH_MODE=token", "--env=RAY_AUTH_TOKEN=shared-by-both"
            own += f"--volume={tmp_path}:/data", f"--volume={models}:/mnt/models:ro"
            docker(
                "run", *own, "--no-healthcheck", "--entrypoint=sh", image, "-c", START, "sh", *role
            )
            until(lambda name=name: "Ray runtime started" in docker("logs", name), 30)

        job = "perplexity", "/data/in", "--model=/mnt/models/llama", *flags, "-o", "/data/out"
        command = ["docker", "exec", head, "logitree", *job, "--ray", f"{head}:6379"]
        with servers.running(command) as (driver, log):
            servers.wait(driver, log, lambda: len(list(out.glob("*.draft"))) == 2)
            docker("kill", worker)
            assert len(corpora.shards(out)) < 12
            assert driver.wait(200) == 0, log.read_text()
    assert corpora.shards(out) == corpora.shards(alone) and not list(out.rglob("*.draft"))
