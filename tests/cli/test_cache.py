"""`logitree cache`"""

import os
import shutil
import time

import pytest

from logitree import Client
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime import locks
from tests.support import checkpoints, commands
from tests.support.sources import Hub, write_lora


@pytest.fixture
def cache(tmp_path, monkeypatch, capsys):
    def run(*words):
        status, said = commands.run("cache", *words)
        assert status == 0, said
        return capsys.readouterr().out + said

    monkeypatch.setenv("LOGITREE_CACHE", str(tmp_path / "cache"))
    return run


def age(build, days):
    os.utime(build.parent, (then := time.time() - days * 86_400, then))


def test_what_is_orphaned_or_unused_goes(cache, llama, tmp_path, monkeypatch):
    assert ": 0, of 0.0 MB" in cache("list") and ": 0, of" in cache("prune")
    Hub(monkeypatch, tmp_path / "hub", {"example/remote": llama})
    step = shutil.copytree(llama, tmp_path / "step-1")
    write_lora(tmp_path / "lora", step)
    names = llama, "example/remote", step, tmp_path / "lora"
    kept, remote, *_ = builds = [built_model(str(name)) for name in names]
    (other := tmp_path / "cache/v6/mine.txt").write_text("not a build")
    shutil.rmtree(tmp_path / "hub")
    (step / "model.safetensors").unlink()
    age(kept, 40), age(remote, 31)

    size = sum(x.stat().st_size for x in kept.iterdir())
    lines = cache("list").splitlines()
    assert lines[-2].split()[1:] == [f"{size / 1e6:.1f}", "40.0", str(llama)]
    assert ["gone" in line for line in lines[1:-1]] == [True, True, False, False]
    assert ": 2, of" in cache("prune")
    assert [x.exists() for x in builds] == [True, True, False, False]
    assert built_model(str(llama)) == kept
    assert "example--remote" in cache("prune", "--days=30") and kept.exists()
    cache("prune", "--days=0")
    assert list(other.parent.iterdir()) == [other]


def test_a_build_stays_while_it_is_served_or_made(cache, tmp_path):
    build = built_model(str(model := checkpoints.write_llama(tmp_path / "step")))
    with Client(model=model, threads=1):
        shutil.rmtree(model)
        assert "using or building them: 1" in cache("prune", "--days=0") and build.exists()
    with locks.exclusive(build.parent.with_name(f"{build.parent.name}.lock")):
        assert "using or building them: 1" in cache("prune") and build.exists()
    assert ": 1, of" in cache("prune") and not build.exists()
