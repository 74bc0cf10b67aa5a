"""Installs as a user would, outside the checkout and with no extras."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest
import yaml

from tests.support import oracle, servers

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

SCORE = "import logitree, sys; print(logitree.Client(sys.argv[1]).score([1, 30], [40]).sum)"


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def without_compilers(folder):
    """A PATH on which each name of a compiler, an assembler or a linker is a program that fails."""
    folder.mkdir()
    for name in "cc", "c++", "gcc", "g++", "clang", "as", "ld":
        (folder / name).symlink_to(shutil.which("false"))
    return f"{folder}:{os.environ['PATH']}"


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, servers.ROOT)  # By way of the sdist.
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{servers.ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_plain_install_serves_and_scores(source, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", without_compilers(tmp_path / "programs"))
    monkeypatch.setenv("LOGITREE_CACHE", str(tmp_path / "cache"))
    scripts = tmp_path / "venv/bin"
    pip = sys.executable, "-m", "pip", "--python", scripts / "python"  # Newer, and twice as fast.
    run(sys.executable, "-m", "venv", "--without-pip", scripts.parent)
    run(*pip, "install", "-q", "--no-compile", source(tmp_path))
    installed = json.loads(run(*pip, "list", "--format=json"))
    assert not {"torch", "transformers", "pytest"} & {package["name"] for package in installed}

    monkeypatch.chdir(tmp_path)
    expected = pytest.approx(oracle.score_pair(llama, [1, 30], [40])["sum"], abs=1e-4)
    run(scripts / "logitree", "build", llama, "--out", "built")
    for arguments in ([llama], ["--model-repository=built"]):
        with servers.embedded(*arguments, program=scripts / "logitree") as server:
            assert "Using logitree's" in server.output
            assert "Copy as curl" in httpx.get(server.url()).text
            for scheme in ("http", "grpc"):
                assert float(run(scripts / "python", "-c", SCORE, server.url(scheme))) == expected
    row = '{"prompt": "Hi", "continuation": " yes"}'
    scored = run(scripts / "logitree", "score", "-", "--model", llama, input=row)
    assert json.loads(scored)["tokens"] == [" yes"]
    assert "docker build" in run(scripts / "logitree", "compose", "--gpus=0,1", "--out=two")
    shipped = (servers.ROOT / "deploy/haproxy.cfg").read_text()
    assert (tmp_path / "two/haproxy.cfg").read_text() == shipped
    services = yaml.safe_load((tmp_path / "two/compose.yaml").read_text())["services"]
    assert services["replica-1"]["image"] == "logitree:gpu" and "build" not in services["replica-1"]
    shutil.rmtree(scripts.parent)
