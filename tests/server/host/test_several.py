"""Several language models in one host, and the repositories that hold them."""

import asyncio
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from logitree import InvalidRequestError, NotFoundError
from logitree_cli.main import main
from logitree_nodes import ModelError, Request
from logitree_nodes.engine.scheduler import Scheduler
from logitree_server.host import launch
from logitree_server.host.repository import Repository
from tests.support import oracle, servers

PAIR = [5, 6, 7], [8, 9]
IDS = {"prompt_ids": np.array([PAIR[0]]), "continuation_ids": np.array([PAIR[1]])}
TEXT = {"text": np.array([[b"The capital is"]], object)}


def expected(checkpoint):
    return pytest.approx(oracle.score_pair(checkpoint, *PAIR)["sum"], abs=1e-4)


def score(repository, name="score_ids"):
    return asyncio.run(repository.infer(name, IDS, ["sum"]))["sum"].item()


def build(*words, out):
    return main(["build", *map(str, words), "--out", str(out)])


@pytest.fixture(scope="module")
def two(llama, gpt2, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    assert build(f"a.1={llama}", f"b={gpt2}", out=out) == 0
    return out


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/lr=3").mkdir(parents=True)
    Path("a=b").mkdir()
    assert launch.named(["runs/lr=3"]) == {"": "runs/lr=3"}
    assert launch.named(["a=b"]) == {"": "a=b"}
    words = ["org/Llama-3.1-8B", "runs/lr=3", "x=runs/lr=3", "é t/onnx/model.onnx", "runs/"]
    assert list(launch.named(words)) == ["Llama-3.1-8B", "lr-3", "x", "t", "runs"]
    for words, cause in [
        (["one/final", "two/Final"], "two models are named 'Final'"),
        (["m", "m.logits=n"], "logits is one of its own parts"),
        (["m="], "no MODEL"),
        *[
            ([f"{x}=m"], "its name cannot be")
            for x in ("", "../x", "x y", 'x"', "-x", "x\n", "x" * 97)
        ],
    ]:
        with pytest.raises(ModelError, match=cause):
            launch.named(words)


@pytest.mark.parametrize("stored", [True, False])
def test_each_name_reaches_its_own_model(two, llama, gpt2, stored):
    models = {} if stored else {"a.1": str(llama), "b": str(gpt2)}
    with launch.load_all({}, models, two if stored else None) as repository:
        assert repository.names == ["a.1", "b"]
        assert sum(thread.name.endswith("logits") for thread in threading.enumerate()) == 2
        for prefix, checkpoint, other in ("", llama, "b."), ("a.1.", llama, "b."), ("b.", gpt2, ""):
            before = repository.find(f"{other}logits").readings()["model_calls_total"]
            assert score(repository, f"{prefix}score_ids") == expected(checkpoint)
            asyncio.run(repository.infer(f"{prefix}perplexity", TEXT, []))
            prompt = {"text_input": TEXT["text"][0], "max_tokens": np.array([2])}
            asyncio.run(repository.infer(f"{prefix}generate", prompt, []))
            assert repository.find(f"{other}logits").readings()["model_calls_total"] == before


def test_models_take_turns_at_the_processor(two, monkeypatch):
    inside, met, step = set(), [], Scheduler.step

    def watched(scheduler):
        inside.add(scheduler)
        threading.Event().wait(0.005)
        met.append(len(inside))
        try:
            return step(scheduler)
        finally:
            inside.remove(scheduler)

    async def both(repository):
        for _ in range(5):
            await asyncio.gather(*(repository.infer(x, IDS, []) for x in ("logits", "b.logits")))

    monkeypatch.setattr(Scheduler, "step", watched)
    with Repository(two) as repository:
        asyncio.run(both(repository))
    assert len(met) >= 10 and set(met) == {1}


@pytest.mark.parametrize(
    ("budget", "mebibytes"), [("8", 8), pytest.param("auto", 1024, marks=pytest.mark.thorough)]
)
def test_the_cache_is_cut_among_the_models_that_are_loaded(two, llama, gpt2, budget, mebibytes):
    def sizes():
        """A slot has each layer's keys and values, and the last layer's input, in float32."""
        slots = {"logits": 4 * (3 * 2 * 16 + 48), "b.logits": 4 * (2 * 2 * 36 + 36)}
        loaded = {name: repository.models[name] for name in slots if name in repository.models}
        for model in loaded.values():
            asyncio.run(model.infer(Request(IDS)))
        held = [x.readings()["cache_capacity_tokens"] * slots[name] for name, x in loaded.items()]
        return [round(size / (mebibytes << 20), 2) for size in held]

    with Repository(two, {"cache_mb": budget}, control=True) as repository:
        assert sizes() == [0.5, 0.5]
        asyncio.run(repository.unload("b"))
        assert (sizes(), score(repository)) == ([1], expected(llama))
        with pytest.raises(NotFoundError), repository.hold("b"):
            pass  # It must not get the one model that is left.
        asyncio.run(repository.load("b"))
        assert (sizes(), score(repository, "b.score_ids")) == ([0.5, 0.5], expected(gpt2))


def test_a_model_of_the_command_line_is_built_again_and_the_old_gives_up_its_cache(
    llama, gpt2, tmp_path
):
    checkpoint = shutil.copytree(llama, tmp_path / "checkpoint")
    with launch.load_all({}, {"m": str(checkpoint)}, None, control=True) as repository:
        with repository.hold(None) as held:
            shutil.rmtree(checkpoint)
            shutil.copytree(gpt2, checkpoint)
            asyncio.run(repository.load("m"))
            old = asyncio.run(held.find("score_ids").infer(Request(IDS)))["sum"].item()
            assert (old, score(repository)) == (expected(llama), expected(gpt2))
            assert held.find("logits").readings()["cache_capacity_tokens"] == 0
        (checkpoint / "model.safetensors").write_bytes(b"")
        with pytest.raises(InvalidRequestError, match=r"'m': cannot read model\.safetensors"):
            asyncio.run(repository.load("m"))  # With no path of the server's.
        assert score(repository, "m.score_ids") == expected(gpt2)


def test_files_that_are_overwritten_or_half_replaced_leave_the_old_model(two, gpt2, tmp_path):
    root = shutil.copytree(two, tmp_path / "root")
    with Repository(root, control=True) as repository:
        (root / "b.logits/1/trunk.onnx.data").write_bytes(b"")
        with pytest.raises(InvalidRequestError, match=r"b\.logits/1/trunk\.onnx\.data is damaged"):
            asyncio.run(repository.load("b"))
        shutil.copytree(root / "logits/1", root / "b.logits/1", dirs_exist_ok=True)
        with pytest.raises(InvalidRequestError, match="different tokenizers"):
            asyncio.run(repository.load("b.logits"))
        assert score(repository, "b.score_ids") == expected(gpt2)


@pytest.mark.thorough
def test_an_update_replaces_adds_and_keeps_what_was_edited(llama, gpt2, tmp_path, capsys):
    root = tmp_path / "root"
    assert build(llama, out=root) == 0
    config = root / "logits/config.pbtxt"
    config.write_text(edited := config.read_text() + "# Mine.\n")
    with Repository(root, control=True) as repository:
        assert build(gpt2, "--update", out=root) == 0
        asyncio.run(repository.load("score_ids"))
        assert (score(repository), config.read_text()) == (expected(gpt2), edited)

        assert build(f"new={llama}", "--update", out=root) == 0
        for name in "new", gpt2.name:  # The first has been given a name too.
            asyncio.run(repository.load(name))
        assert repository.names == [gpt2.name, "new"]
        assert score(repository, "new.score_ids") == expected(llama)

        assert build(f"{gpt2.name}={llama}", "--update", out=root) == 0
        asyncio.run(repository.load(gpt2.name))
        assert score(repository) == score(repository, f"{gpt2.name}.score_ids") == expected(llama)
    assert build(llama, "--update", out=root) == 1
    assert "as NAME=MODEL" in capsys.readouterr().err
    assert not [path for path in root.rglob(".*") if path.is_dir()]


def files(root):
    found = (x for x in root.rglob("*") if x.is_file() and x.name != ".update.lock")
    return {path.relative_to(root): path.read_bytes() for path in found}


def fail_renames(monkeypatch, fails):
    def rename(path, target):
        if fails(target):
            raise OSError(28, "No space left on device")
        return real(path, target)

    real = Path.rename
    monkeypatch.setattr(Path, "rename", rename)


@pytest.mark.parametrize(("stored", "at"), [("two", "b.scorer/1"), ("repository", "b.scorer")])
def test_an_update_that_fails_is_undone(request, llama, tmp_path, monkeypatch, stored, at):
    root = shutil.copytree(request.getfixturevalue(stored), tmp_path / "root")
    before, once = files(root), iter([True])
    fail_renames(monkeypatch, lambda target: target == root / at and next(once, False))
    assert (build(f"b={llama}", "--update", out=root), files(root)) == (1, before)


@pytest.mark.parametrize("at", ["b.scorer/1", "c.scorer"])
def test_an_update_that_is_killed_is_finished_by_the_next(two, llama, tmp_path, monkeypatch, at):
    """From one move on, every move fails, so nothing is undone."""
    words, moves = (f"{at[0]}={llama}", "--update"), []
    whole, root = (shutil.copytree(two, tmp_path / name) for name in ("whole", "root"))
    with monkeypatch.context() as patch:
        fail_renames(patch, lambda target: moves.append(target) or root / at in moves)
        assert build(*words, out=root) == 1 and not (root / at).exists()
    assert build(*words, out=root) == build(*words, out=whole) == 0
    assert files(root) == files(whole)


def test_an_update_takes_nothing_of_the_users(two, llama, tmp_path, capsys):
    root = shutil.copytree(two, tmp_path / "root")
    (link := root / "b.scorer/1/mine").symlink_to(tmp_path)
    (root / "c.tokenizer").mkdir()
    assert build(f"b={llama}", "--update", out=root) == 0 and link.readlink() == tmp_path
    assert build(f"c={llama}", "--update", out=root) == 1
    assert "has a folder named c.tokenizer" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_repository_of_the_first_format_is_updated_as_it_serves(gpt2, tmp_path):
    shutil.unpack_archive(servers.ROOT / "tests/formats/v1.zip", tmp_path)
    root, old = tmp_path / "packed/repository", expected(tmp_path / "packed/checkpoint")
    with Repository(root, control=True) as repository:
        for name, first in ("b", old), ("model", expected(gpt2)):
            assert build(f"{name}={gpt2}", "--update", out=root) == 0
            asyncio.run(repository.load(name))
            assert (score(repository), score(repository, "b.score_ids")) == (first, expected(gpt2))
