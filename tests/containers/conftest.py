import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.containers.stack import NAME, docker
from tests.support import servers

_PACKAGES = "ca-certificates,libpython3.11,passwd,python-is-python3,python3-venv,wget"


@pytest.fixture(scope="session", autouse=True)
def bases():
    """The public images if they can be pulled, and else stand-ins, in the variables too."""
    if not shutil.which("docker"):
        pytest.skip("there is no docker command")
    for words in ["info"], ["compose", "version"], ["buildx", "version"]:
        if docker(*words, check=False).returncode:
            pytest.skip(f"`docker {' '.join(words)}` fails, so there is no engine or no plugin")
    files = "".join(
        (servers.ROOT / x).read_text() for x in ("deploy/Dockerfile", "docker-compose.yml")
    )
    public = dict(re.findall(r"(\w+_IMAGE)(?:=|:-)([^\s}]+)", files))
    can_pull = not docker("pull", public["HAPROXY_IMAGE"], check=False).returncode
    found = public if can_pull else _stand_ins()
    with pytest.MonkeyPatch.context() as patch:
        for name, image in found.items():
            patch.setenv(name, image)
        yield found


def _stand_ins():
    if docker("image", "inspect", debian := f"{NAME}:debian", check=False).returncode:
        command = [
            "mmdebstrap",
            "--quiet",
            "--variant=apt",
            f"--include={_PACKAGES}",
            "bookworm",
            "-",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as root:
            docker("import", "-", debian, stdin=root.stdout)
        assert not root.returncode
    [packages] = servers.TRITON_VENV.glob("lib/python*/site-packages")
    found, file = {"PYTHON_IMAGE": debian}, Path(__file__).with_name("bases.Dockerfile")
    for name, context in ("triton", packages), ("haproxy", servers.ROOT / ".ci"):
        found[f"{name.upper()}_IMAGE"] = tag = f"{NAME}:base-{name}"
        docker(
            "build",
            "-f",
            file,
            "--target",
            name,
            f"--build-arg=DEBIAN={debian}",
            "-t",
            tag,
            context,
        )
    return found


@pytest.fixture(scope="session")
def models(llama, gpt2, tmp_path_factory):
    """A folder of them that the image's user can read."""
    folder = tmp_path_factory.mktemp("containers") / "models"
    for name, model in ("llama", llama), ("gpt2", gpt2):
        shutil.copytree(model, folder / name)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder
