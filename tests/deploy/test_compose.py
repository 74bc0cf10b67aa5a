"""What Compose makes of the file. No container is started."""

import json
import os
import shutil
import subprocess

import pytest

from logitree_cli.arguments import parse
from tests.support import servers

pytestmark = pytest.mark.deploy


def services(*flags, **variables):
    program = [path] if (path := shutil.which("docker-compose")) else ["docker", "compose"]
    command = [*program, "--env-file", os.devnull, *flags, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return json.loads(subprocess.check_output(command, cwd=servers.ROOT, env=environment))[
        "services"
    ]


@pytest.mark.parametrize(
    ("profile", "names"),
    [
        ([], {"logitree"}),
        (["--profile=cpu"], {"cpu"}),
        (["--profile=triton"], {"triton", "gateway"}),
        (["--profile=replicas"], {"nginx", "replica-1", "replica-2"}),
    ],
)
def test_each_profile_has_commands_that_parse_and_two_ports_on_loopback(profile, names):
    found = services(*profile)
    assert found.keys() == names
    ports = [port for service in found.values() for port in service.get("ports", [])]
    assert [(p["host_ip"], p["target"]) for p in ports] == [("127.0.0.1", n) for n in (8000, 8001)]
    for name in names - {"nginx", "triton"}:
        assert parse(found[name]["command"]).host == "0.0.0.0"


def test_the_variables():
    service = services(MODEL="org/a name", ARGS="--cache-mb 9", LOGITREE_API_KEY="k")["logitree"]
    arguments = parse(service["command"])
    assert (arguments.model, arguments.cache_mb, arguments.device) == ("org/a name", 9, "cuda")
    assert service["environment"]["LOGITREE_API_KEY"] == "k"
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
