"""Our own Dockerfile and compose file on a real engine, under names that no user has."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import servers

NAME = "logitree-test"
IMAGES = {
    **dict.fromkeys(["logitree", "replica-1"], "gpu"),
    **dict.fromkeys(["cpu", "gateway"], "cpu"),
    "replica-2": "gpu-2",
    "triton": "triton",
}
_OF_THE_HUB = "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT"


def docker(*words, check=True, **options):
    command = ["docker", *map(str, words)]
    ended = subprocess.run(command, stdout=-1, stderr=-2, text=True, check=False, **options)
    assert not (check and ended.returncode), ended.stdout[-6000:]
    return ended.stdout if check else ended


def inspected(name):
    return json.loads(docker("inspect", name))[0]


def until(is_true, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def build(tag, bases, context=servers.ROOT, **arguments):
    words = [f"--build-arg={name}={x}" for name, x in (bases | arguments).items()]
    for name, variable in ("pip_config", "PIP_CONFIG_FILE"), ("pip_cert", "PIP_CERT"):
        words += [f"--secret=id={name},src={os.environ.get(variable, os.devnull)}"]
    docker("build", "-f", "deploy/Dockerfile", "-t", f"{NAME}:{tag}", *words, ".", cwd=context)
    return f"{NAME}:{tag}"


class Stack(servers.Server):
    """Its override takes the GPUs away, mounts `models` at /mnt, and checks health more often."""

    def __init__(self, file, override, profile, variables):
        http, grpc = servers.free_ports(2)
        super().__init__(f"127.0.0.1:{http}", f"127.0.0.1:{grpc}", None, None)
        self._flags = "-p", NAME, "--env-file", os.devnull, "-f", file, "-f", override
        self._flags += ("--profile", profile)
        self._environment = (
            os.environ | variables | {"HTTP_PORT": str(http), "GRPC_PORT": str(grpc)}
        )

    @property
    def output(self):
        return self.compose("logs")

    def compose(self, *words, **options):
        return docker("compose", *self._flags, *words, env=self._environment, **options)

    def up(self, *words):
        ended = self.compose("up", "--wait", "--wait-timeout=300", *words, check=False)
        assert not ended.returncode, ended.stdout[-6000:] + self.output[-6000:]

    def container(self, service):
        return f"{NAME}-{service}-1"

    def health(self, service):
        return inspected(self.container(service))["State"]["Health"]["Status"]


@contextmanager
def stack(models, profile, file=servers.ROOT / "docker-compose.yml", **variables):
    own = {"DEVICE": None, "TQDM_MININTERVAL": "0", **dict.fromkeys(_OF_THE_HUB)}
    mounts = [f"{models}:/mnt/models:ro"]
    if authorities := os.environ.get("SSL_CERT_FILE"):  # A mirror of the Hub may have its own.
        mounts.append(f"{authorities}:/mnt/authorities:ro")
        own["SSL_CERT_FILE"] = "/mnt/authorities"
    lines = ["services:"]
    for service in (x for x in [*IMAGES, "proxy"] if f"\n  {x}:" in Path(file).read_text()):
        lines += [f"  {service}:", "    healthcheck: {interval: 1s}"]
        if service in IMAGES:
            tag = IMAGES[service] if file.parent == servers.ROOT else "gpu"
            lines += [f"    image: {NAME}:{tag}", "    deploy: !reset {}"]
            lines += [f"    volumes: {json.dumps(mounts)}", f"    environment: {json.dumps(own)}"]
    (override := models.parent / "override.yml").write_text("\n".join(lines))
    made = Stack(file, override, profile, variables)
    try:
        yield made
    finally:
        made.compose("down", "--volumes", "--remove-orphans", "--timeout=0")
