"""Whatever is run into a folder, each result is whole, of one model, and of its own input."""

import json
import os
import random
import shutil
import subprocess
import sys
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from tests.support import checkpoints, corpora, servers
from tests.support.commands import run
from tests.support.corpora import documents, read, write

NAMES = "a.jsonl", "b.jsonl.gz", "deep/c.jsonl"
perplexity = cache(corpora.perplexity)


@pytest.fixture(scope="module")
def models(llama, server, tmp_path_factory):
    """The checkpoint behind each of two URLs."""
    other = checkpoints.write_llama(tmp_path_factory.mktemp("other"), num_hidden_layers=1)
    with servers.embedded(other) as second:
        yield {server.url("grpc"): llama, second.url("grpc"): other}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def start(out, *arguments, killed_at=0, most_bytes=0):
    command = [sys.executable, "-m", "tests.support.killed", out, killed_at, most_bytes]
    command += ["perplexity", *arguments, "-o", f"{out}/"]
    return subprocess.Popen(
        [*map(str, command)], cwd=servers.ROOT, stderr=subprocess.PIPE, text=True
    )


class Inputs:
    """Two corpora whose files have the same names, sizes and times. No two have an id in common."""

    def __init__(self, top):
        self.top, self.versions, self._ids = top, {}, count(100, 3)
        for corpus in "xy":
            for name in NAMES:
                self.change(top / corpus / name)

    def change(self, path, *, spoilt=False):
        ids = range(first := next(self._ids), first + 3)
        rows = [{"id": n, "text": ["Hi yes", "yes Hi", "The is"][n % 3]} for n in ids]
        os.utime(write(path, rows + [{"text": None}] * spoilt), (1, 1))
        self.versions.setdefault(str(path), []).append(list(ids))


def results(out, inputs, models):
    """For each, its input and its ids. They must all be of one run."""
    found, runs = {}, set()
    for name in corpora.shards(out):
        rows, record = read(out / name), json.loads((out / f".logitree/{name}.done").read_text())
        found[name] = record["origin"], [row["id"] for row in rows]
        assert found[name][1] in inputs.versions[record["origin"]]
        for row in rows:
            text = ["Hi yes", "yes Hi", "The is"][row["id"] % 3]
            near = pytest.approx(row["perplexity"], 1e-4)
            [url] = (url for url, model in models.items() if perplexity(model, text) == near)
            runs.add((url, "text" in row))
    assert len(runs) < 2
    return found, runs


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.thorough) for x in range(1, 5))]
)
def test_random_commands_against_one_folder(models, out, tmp_path, seed):
    draw, inputs, before = random.Random(seed), Inputs(tmp_path), {}
    usual = [draw.choice([*models]), "x", False]  # The model, the corpus and --keep-input.

    def command():
        own, at = list(usual), draw.randrange(3)
        own[at] = draw.choice([[*models], "xy", [False, True]][at])
        url, corpus, keeps = own
        flags = ["--keep-input"] * keeps + ["--on-error=skip"] * (draw.random() < 0.6)
        if draw.random() < 0.25:
            flags, usual[:] = [*flags, "--overwrite"], own
        part = draw.choice([None, None, 0, 1])
        flags += [f"--shard={part}/2"] * (part is not None)
        harm = draw.choice([{}, {}, {"killed_at": draw.randint(1, 25)}, {"most_bytes": 450}])
        paths = [tmp_path / corpus / x for x in (NAMES if part is None else NAMES[part::2])]
        return start(out, tmp_path / corpus, "--url", url, *flags, **harm), (url, keeps), paths

    for _ in range(14):
        if draw.random() < 0.5:
            path = Path(draw.choice([*inputs.versions]))
            inputs.change(path, spoilt=draw.random() < 0.4)
        running = [command() for _ in range(draw.choice([1, 1, 2]))]
        assert not any("Traceback" in process.communicate()[1] for process, *_ in running)
        found, runs = results(out, inputs, models)
        if not any("--overwrite" in process.args for process, *_ in running):
            assert all(found[name][0] == origin for name, (origin, _) in before.items())
        elif len(running) > 1:
            running = []  # Either may have replaced the other's work.
        for _, own, paths in (x for x in running if x[0].returncode == 0):
            assert runs == {own}
            assert all((str(x), inputs.versions[str(x)][-1]) in found.values() for x in paths)
        before = found


@pytest.mark.thorough
@pytest.mark.parametrize("overwrites", [False, True])
def test_a_kill_at_each_step_of_replacing_results(models, out, tmp_path, overwrites):
    inputs, (first, second) = Inputs(tmp_path), models
    assert start(tmp_path / "saved", tmp_path / "x", "--url", first).wait() == 0
    inputs.change(path := tmp_path / ("y" if overwrites else "x") / NAMES[0])
    again = "perplexity", path, "--url", second if overwrites else first, "-o", out
    for step in count(1):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "saved", out)
        status = start(out, *again[1:4], *["--overwrite"] * overwrites, killed_at=step).wait()
        assert len(results(out, inputs, models)[0]) == 3 or overwrites
        assert run(*again)[0] == 0 or (overwrites and run(*again, "--overwrite")[0] == 0)
        assert results(out, inputs, models)[0][NAMES[0]][1] == inputs.versions[str(path)][-1]
        assert not list(out.rglob("*.draft"))
        if status == 0:
            break
    assert step > 8


def test_a_shard_stays_until_its_replacement_is_whole(folder, models, out, tmp_path):
    for at, name in enumerate(NAMES):
        write(tmp_path / "in" / name, [*documents(2, 2 * at), {"text": None}])
    folder.run(*(command := ("perplexity", tmp_path / "in", "-o", out)), "--on-error=skip")
    before = corpora.shards(out)
    for name in NAMES:
        (tmp_path / "in" / name).touch()
    assert "text must be a string" in folder.refusal(*command)
    assert "text must be a string" in folder.refusal(*command, "--overwrite")
    assert run(*command, "--url", [*models][1], "--overwrite")[0] == 1
    assert corpora.shards(out) == before and len(before) == 3


def test_a_file_stays_until_its_replacement_is_whole(folder, tmp_path):
    folder.run("perplexity", "-o", out := tmp_path / "out.jsonl", rows=documents(1))
    before, rows = out.read_bytes(), documents(300, words=1)
    out.chmod(0o600)
    assert "line 301" in folder.refusal("perplexity", "-o", out, "--overwrite", rows=[*rows, {}])
    assert out.read_bytes() == before
    assert "after 256 rows" in folder.run("perplexity", "-o", out, rows=rows).said
    assert [row["id"] for row in read(out)] == list(range(300)) and out.stat().st_mode & 0o77 == 0
    folder.refusal("perplexity", "-o", out, "--overwrite", rows=[*rows, {}])
    out.unlink()
    assert "after 256 rows" in folder.run("perplexity", "-o", out, rows=rows).said


def test_overwriting_removes_no_input(folder, out, tmp_path):
    write(tmp_path / "in/en/a.jsonl", documents(1))
    folder.run("perplexity", tmp_path / "in", "-o", out, "--keep-input")
    assert "is an input file" in folder.refusal("perplexity", out / "en", "-o", out, "--overwrite")


def test_a_second_model_is_refused_whichever_shards_it_has(models, out, tmp_path):
    inputs, (first, second) = Inputs(tmp_path), models
    assert run("perplexity", tmp_path / "x/a.jsonl", "-o", f"{out}/", "--url", first)[0] == 0
    status, said = run("perplexity", tmp_path / "x/b.jsonl.gz", "-o", out, "--url", second)
    assert status == 1 and said.count("fingerprint") == 2
    command = "perplexity", tmp_path / "x/b.jsonl.gz", "-o", out, "--url", second, "--overwrite"
    assert "--overwrite removes: 1" in run(*command)[1]
    assert list(results(out, inputs, models)[0]) == ["b.jsonl.gz"]


def test_a_second_model_is_refused_before_the_first_has_a_result(models, out, tmp_path):
    first, second = models
    os.mkfifo(slow := tmp_path / "slow.jsonl")
    command = "perplexity", write(tmp_path / "b.jsonl", documents(1)), "-o", out, "--url", second
    running = start(out, slow, "--url", first)
    with slow.open("wb"):  # Which waits until it is read.
        assert "was begun by" in run(*command)[1]
        running.kill()
        running.wait()
    assert run(*command)[0] == 0  # A run that left nothing holds no claim.


def test_an_input_of_the_same_size_and_time_is_still_another(folder, out, tmp_path):
    inputs = Inputs(tmp_path)
    folder.run("perplexity", tmp_path / "x/a.jsonl", "-o", f"{out}/")
    inputs.change(tmp_path / "x/a.jsonl")
    assert "done again: 1" in folder.run("perplexity", tmp_path / "x/a.jsonl", "-o", out).said
    for _ in "while the first is there", "and once it is gone":
        assert "x/a.jsonl, not" in folder.refusal("perplexity", tmp_path / "y/a.jsonl", "-o", out)
        shutil.rmtree(tmp_path / "x", ignore_errors=True)


@pytest.mark.parametrize("inputs", ["c", "c/**/*.jsonl", "c/*"])
def test_results_inside_the_input_are_passed_by(folder, tmp_path, inputs):
    write(tmp_path / "c/a.jsonl", documents(2))
    folder.run("perplexity", tmp_path / "c", "-o", kept := tmp_path / "c/kept", "--keep-input")
    ran = folder.run("perplexity", tmp_path / inputs, "-o", tmp_path / "c/kept2")
    assert ran.summary["rows"] == 2 and "Folders of results" in ran.said
    assert folder.run("perplexity", tmp_path / "c/k?pt/*.jsonl").summary["rows"] == 2
    ran = folder.run("perplexity", kept)
    assert ran.summary["rows"] == 2 and "a.jsonl: it has an earlier run's results" in ran.said
