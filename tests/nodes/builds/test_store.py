import signal
import subprocess
import sys

import pytest

from logitree_nodes import ModelError
from logitree_nodes.builds import hub
from logitree_nodes.builds.store import built_model
from tests.support import checkpoints, oracle
from tests.support.engine import Engine

PAIR = ([1, 30, 40], [50, 60])
BUILD = "import sys; from logitree_nodes.builds.store import built_model as b; b(sys.argv[1])"
DIE_HALF_WAY = "import os; os.fsync = lambda *_: os.kill(os.getpid(), 9)\n"  # After the graphs.


def assert_scores(model, folder):
    expected = oracle.score_pair(folder, *PAIR)["sum"]
    assert Engine(model).score([PAIR])["sum"][0, 0] == pytest.approx(expected, abs=1e-4)


def test_a_folder_is_built_again_only_when_its_model_changes(tmp_path):
    first = built_model(str(checkpoints.write_llama(tmp_path)))
    (tmp_path / "results.json").write_text("{}")
    assert built_model(str(tmp_path)) == first
    checkpoints.write_llama(tmp_path, rope_theta=50.0)
    assert_scores(tmp_path, tmp_path)
    assert not first.exists()


def test_a_killed_build_leaves_nothing_that_is_used(tmp_path):
    folder = checkpoints.write_llama(tmp_path)
    killed = subprocess.run([sys.executable, "-c", DIE_HALF_WAY + BUILD, folder], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert_scores(folder, folder)
    built = built_model(str(folder))
    assert list(built.parent.iterdir()) == [built]


def test_builds_at_once_do_the_work_once(tmp_path):
    command = [sys.executable, "-c", BUILD, checkpoints.write_llama(tmp_path)]
    builders = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    logs = [builder.communicate()[1] for builder in builders]
    assert [builder.returncode for builder in builders] == [0, 0, 0]
    assert sum("Building: 100%" in log for log in logs) == 1
    assert_scores(tmp_path, tmp_path)


def test_a_built_id_needs_no_network(llama, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: llama)
    monkeypatch.setattr(hub, "list_repo_files", offline)
    built_model("example/tiny")
    monkeypatch.setattr(hub, "snapshot_download", offline)
    assert_scores("example/tiny", llama)
    with pytest.raises(ModelError, match="no route to host"):
        built_model("example/tiny@another-revision")


def test_a_mistyped_path_is_not_looked_up(tmp_path):
    with pytest.raises(ModelError, match="neither a folder nor a Hugging Face id"):
        built_model(str(tmp_path / "missing"))
