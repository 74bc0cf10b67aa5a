import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from openai import OpenAI
from tokenizers import Tokenizer

from logitree import Client, InvalidRequestError, Span
from logitree_cli.jobs.writers.folder_records import FORMAT_VERSION as FOLDER_VERSION
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime.card import FORMAT_VERSION, Card
from tests.formats.freeze import HERE
from tests.support import checkpoints, commands, corpora, engine, oracle, servers


@pytest.mark.parametrize("kind", ["packed", "padded"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_repository_of_each_format_still_serves(tmp_path, version, kind):
    shutil.unpack_archive(HERE / f"v{version}.zip", tmp_path)
    checkpoint, repository = tmp_path / kind / "checkpoint", tmp_path / kind / "repository"
    ids = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode("The capital is Paris").ids
    expected = pytest.approx(oracle.score_pair(checkpoint, ids[:-1], ids[-1:])["sum"], abs=1e-4)
    with servers.embedded("--model-repository", repository) as server, Client(server.url()) as c:
        assert c.score(ids[:-1], ids[-1:]).sum == expected
        assert c.score("The capital is", " Paris").sum == expected
        assert c.choose("The capital is", [" Paris", " yes"]).scores[0] == expected
        forced = c.generate("The capital is", max_tokens=1, logit_bias={ids[-1]: 100})
        assert (forced.text, forced.tokens[0].logprob) == (" Paris", expected)
        greedy = c.generate("The capital is", max_tokens=3, temperature=0, logit_bias={2: -100})
        assert [token.id for token in greedy.tokens] == oracle.greedy(
            checkpoint, ids[:-1], 3, never=(0, 1, 2)
        )
        assert bool(forced.stats.model_fingerprint) == (version >= 4)
        if version >= 4 and kind == "packed":  # Or unfinished runs would no longer resume.
            assert Card.read(built_model(str(checkpoint))).fingerprint == (
                forced.stats.model_fingerprint
            )
        if version >= 2 and kind == "packed":
            parts = [Span(ids=ids[:2]), Span(ids=ids[2:-1], isolated=True)]
            spans = [0, 0] + [1] * len(ids[2:-1])
            isolated = oracle.score_pair(checkpoint, ids[:-1], ids[-1:], spans)["sum"]
            assert c.score(parts, "Paris").sum == pytest.approx(isolated, abs=1e-4)
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "yes"}]
        text = {"prompt": "Hi", "continuation": " yes"}
        pair = {"prompt_ids": ids[:-1], "continuation_ids": ids[-1:]}
        for row in {"messages": chat}, text | {"words": True}, pair | {"ranks": True}:
            if version < 5:
                with pytest.raises(InvalidRequestError, match="build it again"):
                    c.score_batch([row])
        if version >= 5:
            [entropy], _ = oracle.positions(oracle.forward(checkpoint, ids[:-1])[-1:], ids[-1:])
            assert c.score(ids[:-1], ids[-1:], entropy=True).entropy == [pytest.approx(entropy)]
        if version >= 2:
            bos = json.loads((checkpoint / "config.json").read_text())["bos_token_id"]
            whole = oracle.score_pair(checkpoint, [bos], [x for x in ids if x != bos])["sum"]
            assert c.perplexity("The capital is Paris").sum == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("version", [2, 4, *range(5, FORMAT_VERSION + 1)])
def test_and_one_in_float16(tmp_path, version):
    shutil.unpack_archive(HERE / f"v{version}-float16.zip", tmp_path)
    pair, repository = ([1, 30], list(range(40, 80))), tmp_path / "repository"
    assert Card.read(repository / "logits/1").format_version == version
    expected = oracle.score_pair(tmp_path / "checkpoint", *pair)["logprobs"]
    with servers.embedded("--model-repository", repository) as server, Client(server.url()) as c:
        assert c.score(*pair).logprobs == pytest.approx(expected, abs=0.02)
        parts, spans = [Span(ids=[30, 31]), Span(ids=pair[1], isolated=True)], [0] * 3 + [1] * 40
        ours, ids = c.score(parts, "Paris"), [1, 30, 31, *pair[1]]
        isolated = oracle.score_pair(tmp_path / "checkpoint", ids, ours.continuation_ids, spans)
        assert ours.logprobs == pytest.approx(isolated["logprobs"], abs=0.02)


@pytest.mark.parametrize(("family", "tolerance"), [("gemma4_text", 0.05), ("gpt2", 1e-4)])
def test_and_those_for_a_gpu_in_format_5(tmp_path, monkeypatch, family, tolerance):
    """Gemma 4's is paged, with keys that are shared, and are turned before its attention."""
    shutil.unpack_archive(HERE / "v5-gpu.zip", tmp_path)
    checkpoint, stored = checkpoints.write(family, tmp_path / "checkpoint"), tmp_path / family
    recipe = Recipe(Card.read(stored).precision)
    assert (
        Card.read(built_model(str(checkpoint), recipe)).fingerprint == Card.read(stored).fingerprint
    )
    pairs, spans = engine.random_spans(np.random.default_rng(0), 8)
    expected = engine.Engine(checkpoint).score(pairs, spans=spans)["logprobs"]
    monkeypatch.setattr(engine, "built_model", lambda *_: stored)
    ours = engine.Engine(checkpoint).score(pairs, spans=spans)["logprobs"]
    np.testing.assert_allclose(ours, expected, atol=tolerance)


def test_a_card_of_format_5_gains_the_settings_that_it_named(tmp_path):
    named = ["repetition_penalty=1.1", "num_beams=4", "suppress_tokens=[1, 2"]
    card = {"format_version": 5, "vocabulary": 9, "context": 9, "unapplied": named}
    (tmp_path / "card.json").write_text(json.dumps(card))
    found = Card.read(tmp_path)
    assert (found.generation.repetition_penalty, list(found.unapplied)) == (1.1, named[1:])


@pytest.mark.parametrize("version", range(1, FOLDER_VERSION + 1))
def test_a_folder_of_results_is_finished(tmp_path, version):
    for name in "v2.zip", f"folder-v{version}.zip":
        shutil.unpack_archive(HERE / name, tmp_path)
    os.utime(tmp_path / "in/a.jsonl.gz", (1, 1))
    flags = (
        "--keep-input",
        "--on-error=skip",
        "--window=9",
        "--model",
        tmp_path / "packed/checkpoint",
    )
    status, said = commands.run("perplexity", tmp_path / "in", "-o", tmp_path / "out", *flags)
    assert status == 0 and "has already: 1 of 2" in said
    assert ("An earlier release" in said) == (version < FOLDER_VERSION)
    assert "Rows scored: 4," in said and "skipped: 2," in said
    stored, new = (corpora.read(tmp_path / "out" / x) for x in ("a.jsonl.gz", "b.parquet"))
    assert [row["sum"] for row in stored] == pytest.approx([row["sum"] for row in new], abs=1e-4)


def test_a_program_written_against_the_first_release(server, llama, tmp_path):
    command = [sys.executable, HERE / "released_program.py", server.url(), server.url("grpc")]
    path = {"PATH": str(Path(servers.LOGITREE).parent)}
    printed = subprocess.check_output([*command, tmp_path], env=os.environ | path)
    ids = Tokenizer.from_file(str(llama / "tokenizer.json")).encode("The capital is Paris").ids
    expected = oracle.score_pair(llama, ids[:-1], ids[-1:])["sum"]
    assert float(printed) == pytest.approx(expected, abs=1e-4)


def test_an_updated_repository_with_older_configs_answers_openais_routes(llama, tmp_path):
    shutil.unpack_archive(HERE / "v3.zip", tmp_path)
    repository = tmp_path / "packed/repository"
    assert commands.run("build", llama, "--out", repository, "--update")[0] == 0
    with servers.embedded("--model-repository", repository, "--threads=1") as server:
        api = OpenAI(base_url=f"{server.url()}/v1", api_key="none")
        reply = api.completions.create(
            model="any", prompt="The capital is Paris", echo=True, max_tokens=0, logprobs=0
        )
    ids = Tokenizer.from_file(str(llama / "tokenizer.json")).encode("The capital is Paris").ids
    expected = oracle.score_pair(llama, ids[:-1], ids[-1:])["sum"]
    assert reply.choices[0].logprobs.token_logprobs[-1] == pytest.approx(expected, abs=1e-4)
