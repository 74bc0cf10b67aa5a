"""Two models, token by token, on each host and through the command."""

import json
import math
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from msgspec.structs import replace
from pyarrow import parquet

from logitree import Client, InvalidRequestError
from logitree_nodes.comparison import rounds
from tests.support import checkpoints, oracle, servers, tokenizers
from tests.support.commands import Folder, run

TEXT = "".join(f"I like basketball {n}, é 🦊. " for n in range(30))
CHAT = [{"role": "user", "content": "The capital is"}, {"role": "assistant", "content": "Paris é"}]
NARROW = {"hidden_size": 24, "max_position_embeddings": 200}


def encode(text):
    return tokenizers.sentencepiece().encode(text).ids


@pytest.fixture(scope="module")
def models(llama, gpt2, tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "a": llama,
        "blurred": checkpoints.write_llama(new("blurred"), edit=checkpoints.blurred),
        "narrow": checkpoints.write_llama(new("narrow"), **NARROW),
        "gpt2": gpt2,
    }


@pytest.fixture(
    scope="module", params=["embedded", pytest.param("triton", marks=pytest.mark.triton)]
)
def front(request, models, tmp_path_factory):
    named = [f"{name}={folder}" for name, folder in models.items()]
    with ExitStack() as stack:
        if request.param == "embedded":
            yield stack.enter_context(servers.embedded(*named))
            return
        folder = tmp_path_factory.mktemp("repository")
        servers.logitree("build", *named, "--out", folder).check_returncode()
        needed = "logits", "tokenizer", "divergence", "vocabulary", "scorer", "score_ids"
        for model in folder.iterdir():  # Each is a process.
            if model.name.rpartition(".")[2] not in needed:
                shutil.rmtree(model)
        triton = stack.enter_context(servers.triton(folder))
        yield stack.enter_context(servers.embedded("--upstream", triton.grpc, verb="gateway"))


@pytest.fixture
def client(front):
    with Client(front.url("grpc")) as client:
        yield client


def expected(ours, theirs, prompt, ids, temperature=1.0):
    rows = (oracle.forward(x, prompt + ids[:-1])[len(prompt) - 1 :] for x in (ours, theirs))
    return oracle.divergence(*rows, ids, temperature)


def check(result, *parts):
    for name in parts[0]:
        right = np.concatenate([part[name] for part in parts])
        np.testing.assert_allclose(getattr(result, name), right, atol=1e-4, err_msg=name)
    assert result.token_count == len(right) == len(result.tokens)
    assert result.mean_kl == pytest.approx(np.mean(result.kl))


@pytest.mark.parametrize(("other", "window"), [("blurred", 320), ("narrow", 200)])
def test_a_text_in_windows_that_fit_both(client, models, other, window):
    ids = encode(TEXT)[1:]
    ends = [*range(window, len(ids), window), len(ids)]
    windows = [
        expected(
            models["a"], models[other], [1, *ids[max(end - window, 0) : start]], ids[start:end]
        )
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    check(result := client.divergence(TEXT, against=other), *windows)
    assert len(windows) > 1 and "".join(result.tokens) == TEXT


def test_pairs_and_chats_are_read_as_score_text_reads_them(client, models):
    both = models["a"], models["blurred"]
    start, ids = encode("The capital"), encode("The capital is Paris</s>")
    pair = client.divergence(
        "The capital", " is Paris", against="blurred", add_eos=True, temperature=2
    )
    check(pair, expected(*both, start, ids[len(start) :], 2))
    text = "[user]The capital is</s>[assistant]"
    start, ids = encode(text), encode(f"{text}Paris é</s>")
    check(
        chat := client.divergence(CHAT, against="blurred"),
        expected(*both, start, ids[len(start) :]),
    )
    assert "".join(chat.tokens) == "Paris é</s>"
    assert chat.logprobs == client.score(start, ids[len(start) :]).logprobs


def test_a_model_against_itself_and_any_batch(client):
    rows = [{"text": TEXT, "window": 64, "stride": 20}, {"messages": CHAT}, {"text": ""}]
    rows += [{"prompt": "Hi", "continuation": "é" * 120, "cache": False}, {"text": "Hi"}]
    for own in client.divergence_batch(rows, against="a"):
        assert set(own.kl) <= {0} and all(own.same_top) and own.logprobs == own.against_logprobs
    together = client.divergence_batch(rows, against="narrow")
    assert [x.over_ctx for x in together] == [False, False, False, True, False]
    for row, own in zip(rows, together, strict=True):
        [alone] = client.divergence_batch([row | {"cache": False}], against="narrow")
        assert repr(replace(own, i=0)) == repr(alone)


def test_the_route_names_both_models(front, models):
    def post(**body):
        return front.post("/divergence", json={"requests": [{"text": "Hi", "key": 7}]} | body)

    reply = post(model="narrow", against="a").json()
    right = expected(models["narrow"], models["a"], [1], encode("Hi")[1:])
    assert reply["results"][0]["kl"] == pytest.approx(right["kl"], abs=1e-4)
    assert reply["results"][0]["key"] == 7 and "ignored_fields" not in reply
    assert (
        post(model="a", against="blurred").json()["results"]
        == post(against="blurred").json()["results"]
    )
    assert (post().status_code, post(against="b").status_code) == (400, 404)
    cause = post(against="gpt2").json()["error"]
    assert all(x in cause for x in (models["a"].name, models["gpt2"].name, "vocabularies differ"))


def test_a_lone_model_does_not_answer_to_a_wrong_name(server, llama):
    def post(name):
        return server.post("/divergence", json={"against": name, "requests": [{"text": "Hi"}]})

    assert post("typo").status_code == 404 and post(llama.name).json()["results"][0]["mean_kl"] == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Hi", "window": 201}, "window must be from 1 to this model's 200"),
        ({"prompt": "Hi"}, "continuation is missing"),
        ({"prompt": ["Hi", " there"], "continuation": None}, "continuation is missing"),
        ({"text": "Hi", "temperature": 0}, "temperature must be"),
        ({"messages": CHAT[:1]}, "no turn of the assistant"),
    ],
)
def test_bad_requests(client, row, cause):
    with pytest.raises(InvalidRequestError, match=f"request 1: .*{cause}"):
        client.divergence_batch([{"text": "Hi"}, row], against="narrow")


def test_a_long_window_is_read_in_parts_and_computed_once(models, monkeypatch):
    rows = [{"text": TEXT, "cache": False}]
    with Client(model=models, cache_mb=0, threads=1) as client:
        whole = client.divergence_batch(rows, against="blurred")
        monkeypatch.setattr(rounds, "HIDDEN_CELLS", 48 * 50)
        parts = client.divergence_batch(rows, against="blurred")
    assert (
        parts.results == whole.results
        and parts.stats.forward_passes > 2 * whole.stats.forward_passes
    )
    assert (
        parts.stats.tokens_computed <= parts.stats.tokens_requested == whole.stats.tokens_requested
    )


def test_the_commands_summary(front, models, tmp_path):
    folder, texts = Folder(tmp_path, front), [TEXT[:at] for at in (10, 100, 140)]
    path = folder.file("texts.jsonl", [{"text": text} for text in texts])
    rows, summary, said = folder.run("divergence", path, "--against", "blurred")
    parts = [expected(models["a"], models["blurred"], [1], encode(x)[1:]) for x in texts]
    kl, same, ours, theirs = (np.concatenate([x[name] for x in parts]) for name in parts[0])
    found = {name: own["value"] for name, own in summary["measures"].items()}
    assert found == pytest.approx(
        {
            "mean_kl": kl.mean(),
            "mean_kl_in_context": (later := np.concatenate([x["kl"][1:] for x in parts])).mean(),
            "same_top": same.mean(),
            "perplexity": math.exp(-ours.mean()),
            "against_perplexity": math.exp(-theirs.mean()),
            "perplexity_ratio": math.exp((ours - theirs).mean()),
        },
        rel=1e-4,
    )
    gaps = [x["kl"].sum() - kl.mean() * len(x["kl"]) for x in parts]
    stderr = math.sqrt(np.square(gaps).sum() * 3 / 2) / len(kl)
    assert summary["measures"]["mean_kl"]["stderr"] == pytest.approx(stderr, rel=1e-2)
    for share, value in summary["quantiles"].items():
        assert value == pytest.approx(
            np.quantile(kl, float(share), method="inverted_cdf"), rel=0.01
        )
    assert [x["kl"] for x in summary["most_moved"]] == pytest.approx(
        np.sort(later)[:-11:-1], abs=1e-4
    )
    first = summary["most_moved"][0]
    assert first["context"] + first["token"] in TEXT and repr(first["context"]) in said

    (shards := tmp_path / "shards").mkdir()
    shutil.copy(path, shards)
    flags = "--model", models["a"], "--against", models["blurred"], "-o", f"{tmp_path}/out/"
    assert run("divergence", shards, *flags)[0] == 0
    written = (tmp_path / "out/texts.jsonl").read_text().splitlines()
    assert list(map(json.loads, written)) == rows
    status, said = run("divergence", shards, *flags, "--against", models["narrow"])
    assert status == 1 and all(f"against {models[x]}" in said for x in ("blurred", "narrow"))


def test_runs_are_typed_and_can_be_ranked(front, models, tmp_path):
    folder, long = Folder(tmp_path, front), {"prompt": "Hi", "continuation": "é" * 200}
    path, outputs = folder.file("x.jsonl", [long, {"text": "Hi é"}]), []
    for name, flags in {
        "a.jsonl": ["--against=blurred"],
        "b.parquet": ["--against=narrow"],
        "c.csv": ["--model=blurred", "--against=a"],
    }.items():
        folder.run("divergence", path, "-o", tmp_path / name, *flags)
        outputs.append(tmp_path / name)
    right = expected(models["a"], models["narrow"], [1], encode("Hi é")[1:])
    assert parquet.read_table(outputs[1])["kl"][1].as_py() == pytest.approx(right["kl"], abs=1e-4)
    summary = folder.run("compare", *outputs[:2]).summary
    found = [summary["measures"][x]["b"] for x in ("mean_kl", "same_top", "against_perplexity")]
    means = [right[x].mean() for x in ("kl", "same_top", "against_logprobs")]
    assert found == pytest.approx([*means[:2], math.exp(-means[2])], rel=1e-4)
    assert summary["over_ctx"] == 1 and "references differ" not in str(summary)
    assert "references differ" in folder.run("compare", *outputs).said
    [row] = folder.run("divergence", "--prompt=Hi", "--continuation= é", "--against=narrow").rows
    assert row["kl"] == pytest.approx(right["kl"][1:], abs=1e-4)
