"""A field that changes a score does so on every interface, and never by chance."""

import json
import math

import pyarrow as pa
import pytest

from logitree import Client, InvalidRequestError, RayScorer
from tests.support import corpora, oracle, tokenizers
from tests.support.commands import logprob

IDS = {"prompt_ids": [1, 30, 31], "continuation_ids": [40, 41, 42, 43]}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_column_with_an_options_name_is_asked_about(folder, llama, tmp_path, suffix):
    row, path = (
        {"prompt": "Hi", "continuation": " yes", "temperature": 0.1},
        tmp_path / f"x{suffix}",
    )
    text = b"prompt,continuation,Temperature\nHi, yes,0.1"
    corpora.write(path, text if suffix == ".csv" else [row])
    for flags in [], ["--on-error=skip", "--rejects", tmp_path / "bad"]:
        said = folder.refusal("score", path, *flags)
        assert "--column temperature=temperature" in said and "--temperature 1" in said
    start, *ids = tokenizers.sentencepiece().encode("Hi yes").ids
    cold = oracle.score_pair(llama, [start, ids[0]], ids[1:], temperature=0.1)["sum"]
    [option] = folder.run("score", path, "--column", "temperature=temperature").rows
    [data] = folder.run("score", path, "--temperature", 1).rows
    assert [option["sum"], data["sum"]] == pytest.approx(
        [cold, logprob(llama, "Hi", " yes")], abs=1e-3
    )
    assert data.get("temperature") == 0.1 or data["Temperature"] == "0.1"


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("score", "top_k", 50),
        ("choose", "method", "greedy"),
        ("choose", "method", "GET"),
        ("perplexity", "window", "Q3"),
        ("perplexity", "stride", 2),
        ("generate", "seed", 7),
        ("generate", "stop", "Oban"),
        ("generate", "max_tokens", 4096),
    ],
)
def test_the_advice_keeps_any_such_column_as_data(folder, command, name, value):
    row = {"prompt": "Hi", "continuation": " a", "choices": [" a"], "text": "Hi", name: value}
    advice = folder.refusal(command, rows=[row]).partition("only data, pass ")[2].splitlines()[0]
    assert folder.run(command, *advice.split(), rows=[row]).rows[0][name] == value


def test_a_ray_scorer_asks_too(llama):
    batch = pa.table({"prompt": ["Hi"], "continuation": [" yes"], "temperature": [0.1]})
    with (
        RayScorer(llama, "score", threads=1) as scorer,
        pytest.raises(ValueError, match="columns="),
    ):
        scorer(batch)
    with RayScorer(llama, "score", fields={"temperature": 1}, threads=1) as scorer:
        assert scorer(batch)["sum"][0].as_py() == pytest.approx(
            logprob(llama, "Hi", " yes"), abs=1e-4
        )


def test_a_mask_and_spans_on_every_interface(folder, server, llama):
    plain = oracle.score_pair(llama, *IDS.values())["logprobs"]
    isolated = oracle.score_pair(llama, *IDS.values(), spans=[0, 1, 1])["sum"]
    rows = [IDS | {"continuation_mask": [2, 0, 1, 2]}, IDS, IDS | {"prompt_spans": [0, 1, 1]}]
    cells = "prompt_ids,continuation_ids,continuation_mask,prompt_spans\n" + "\n".join(
        ",".join(f'"{row.get(x, "")}"' for x in (*IDS, "continuation_mask", "prompt_spans"))
        for row in rows
    )
    replies = server.score(*rows)["results"], folder.run("score", rows=rows).rows
    for masked, whole, apart in *replies, folder.run("score", folder.file("x.csv", cells)).rows:
        assert masked["continuation_ids"] == [40, 42, 43] and apart["isolated"]
        assert masked["logprobs"] == pytest.approx([plain[0], *plain[2:]], abs=1e-4)
        assert [(x["message"], x["token_count"]) for x in masked["turns"]] == [(1, 1), (2, 2)]
        sums = [x["sum"] for x in (*masked["turns"], whole, apart)]
        assert sums == pytest.approx(
            [plain[2], plain[0] + plain[3], sum(plain), isolated], abs=1e-3
        )
    with Client(server.url("grpc")) as client:
        found = client.score(*IDS.values(), continuation_mask=[0, 0, 0, 1])
        assert found.sum == pytest.approx(plain[3], abs=1e-4)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (IDS | {"continuation_mask": [1]}, "1 numbers, for 4"),
        (IDS | {"continuation_lengths": 2}, "send the ids unpadded"),
        ({"prompt": "a", "continuation": "b", "continuation_mask": [1]}, "is for ids"),
        ({"prompt": "a", "continuation": "b", "isolate": False}, "is for tensors"),
    ],
)
def test_such_a_field_is_refused_where_it_cannot_work(server, row, cause):
    with Client(server.url()) as client, pytest.raises(InvalidRequestError, match=cause):
        client.score_batch([row])


def test_a_label_leaves_out_the_spellings_that_extend_it(folder, llama):
    short, long, other = (math.exp(logprob(llama, "Hi", x)) for x in (" yes", " yes is", " B"))
    labels = "--label", "a", " yes", " yes is", "--label", "b", " B"
    [row] = folder.run("choose", "--prompt=Hi", *labels).rows
    assert long / short > 1e-4 and row["scores"] == pytest.approx(
        [*map(math.log, [short, other])], abs=2e-5
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('{{ tags.split(",") | map("upper") }}', '["A","B"]'),
        ('{{ "is " ~ tags.split(",") | select | reverse ~ none }}', 'is ["b","a"]'),
        ("{{ meta.keys() }}{{ [meta | items] }}{{ range(2) }}", '["k"][[["k",1]]][0,1]'),
        ("{{ tags ~ tags.upper }}", None),
        ("{{ namespace(a=1) }}", None),
    ],
)
def test_a_template_never_writes_an_object_as_python_does(folder, source, text):
    rows = [{"tags": "a,b", "meta": {"k": 1}}]
    ran = folder.run("score", "--prompt=Hi", f"--template=continuation= {source}", rows=rows)
    assert (
        "".join(ran.rows[0]["tokens"]) == f" {text}" if text else "not a column of text" in ran.said
    )


def test_compare_has_the_bits_per_byte_of_the_corpus(folder, tmp_path):
    rows = [{"text": text, "note": ""} for text in ("é", "The capital is Paris " * 5, "Hi yes")]
    paths, sizes = (
        [tmp_path / "a.jsonl", tmp_path / "b.csv"],
        [len(x["text"].encode()) for x in rows],
    )
    ran = [
        folder.run("perplexity", "-o", x, f"--window={n}", rows=rows)
        for x, n in zip(paths, (99, 2), strict=True)
    ]
    first = [json.loads(line)["sum"] for line in paths[0].read_text().splitlines()]
    found = (compared := folder.run("compare", *paths)).summary["measures"]["bits_per_byte"]
    assert found["a"] == pytest.approx(-sum(first) / sum(sizes) / math.log(2))
    a, b = (x.summary["measures"]["bits_per_byte"]["value"] for x in ran)
    assert (found["a"], found["b"], found["difference"]) == pytest.approx((a, b, b - a))
    assert compared.rows[0]["note"] == ""
