import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from logitree import Client
from logitree_cli.main import main
from tests.containers.stack import NAME, build, docker, inspected, stack, until
from tests.support import servers

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1500)]

ON_CPU = "--device cpu --threads 1 --cache-mb 8"
PAIRS = [(f"{at}: The fox is", " in Paris") for at in range(64)]


@pytest.fixture(scope="module")
def newer(bases, tmp_path_factory):
    """The image after an edit of our source."""
    context = tmp_path_factory.mktemp("context")
    names = [x[1:] for x in (servers.ROOT / ".dockerignore").read_text().split() if x[0] == "!"]
    subprocess.run(
        ["cp", "-r", "--parents", "deploy", *names, context], cwd=servers.ROOT, check=True
    )
    with (context / "cli/logitree_cli/main.py").open("a") as file:
        file.write("# An edit.\n")
    return build("newer", bases, context)


def test_an_edit_of_the_source_makes_only_the_last_layer_again(bases, newer):
    old, new = (inspected(x)["RootFS"]["Layers"] for x in (build("gpu", bases), newer))
    assert old[:-1] == new[:-1] and old[-1] != new[-1]


@contextmanager
def callers(proxy, expected):
    """Yields a way to wait until each of 32 has had another answer. One's failure is the test's."""
    counts, stop = [0] * 32, threading.Event()

    def call(number):
        with Client(proxy.url(["http", "grpc"][number % 2])) as client:
            while not stop.wait(0.1):
                at = (number + counts[number]) % len(PAIRS)
                assert client.score(*PAIRS[at]).logprobs == expected[at]
                counts[number] += 1

    def all_go_on():
        before = list(counts)
        until(
            lambda: (
                any(x.done() for x in calls)
                or all(x > y + 1 for x, y in zip(counts, before, strict=True))
            ),
            60,
        )

    with ThreadPoolExecutor(32) as threads:
        calls = [threads.submit(call, number) for number in range(32)]
        try:
            yield all_go_on
        except BaseException:
            proxy.compose("kill")  # Or a call that hangs would hold the threads.
            raise
        finally:
            stop.set()
        for each in calls:
            each.result()


@pytest.mark.parametrize("source", ["shipped", "written"])
def test_no_call_fails_whatever_befalls_a_replica(models, server, newer, source, tmp_path):
    with Client(server.url()) as client:
        expected = [client.score(*pair).logprobs for pair in PAIRS]
    file = servers.ROOT / "docker-compose.yml"
    if source == "written":
        assert main(["compose", str(models / "llama"), "--gpus=0,1", f"--out={tmp_path}"]) == 0
        file = tmp_path / "compose.yaml"
    with stack(models, "replicas", file, MODEL="/mnt/models/llama", ARGS=ON_CPU) as both:
        both.up()
        first, second = both.container("replica-1"), both.container("replica-2")

        def await_return(name):
            """Until the proxy sends it calls again."""
            since = str(time.time())
            until(lambda: '"status":' in docker("logs", "--since", since, name), 60)
            all_go_on()

        with callers(both, expected) as all_go_on:
            all_go_on()
            docker("kill", first)
            all_go_on()
            docker("start", first)
            await_return(first)

            docker("pause", second)  # So that it has calls when it is cut off.
            time.sleep(0.5)
            docker("network", "disconnect", f"{NAME}_default", second)
            docker("unpause", second)
            all_go_on()
            docker("network", "connect", "--alias=replica-2", f"{NAME}_default", second)
            await_return(second)

            docker("tag", newer, inspected(second)["Config"]["Image"])
            both.up("--no-build", "--no-deps", "replica-2")
            assert inspected(second)["Image"] == inspected(newer)["Id"]
            await_return(second)

        with ThreadPoolExecutor(2) as threads:
            text, clients = " ".join(map(str, range(70_000))), []
            for scheme in "http", "grpc":
                clients.append(client := Client(both.url(scheme), retries=0))
                client.score(*PAIRS[0])
            running = [threads.submit(x.perplexity, text, cache=False) for x in clients]
            time.sleep(1)
            assert not [x.result() for x in running if x.done()]
            both.compose("down")
            assert running[0].result().sum == running[1].result().sum
