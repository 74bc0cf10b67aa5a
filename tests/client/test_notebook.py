"""A model in the client's process, and results as a notebook uses them."""

import asyncio
import gc
import math
import shutil
import socket
import subprocess
import sys
import threading
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest

from logitree import (
    AsyncClient,
    Client,
    InvalidRequestError,
    LoadError,
    NotFoundError,
    UnavailableError,
)
from logitree.embedded import ModelOptions
from logitree_server.host import launch
from tests.formats.freeze import HERE
from tests.support import oracle, tokenizers
from tests.support.checkpoints import CONTEXT

IDS = tokenizers.sentencepiece().encode("The capital is Paris").ids
PAIR = {"prompt": "The capital is", "continuation": " Paris"}
SMALL = {"cache_mb": 1, "threads": 1}


@pytest.fixture(scope="module")
def client(llama):
    with Client(model=llama, **SMALL) as own:
        yield own


@pytest.fixture(scope="module")
def expected(llama):
    return pytest.approx(oracle.score_pair(llama, IDS[:-1], IDS[-1:])["sum"], abs=1e-4)


def test_both_clients_run_under_a_running_loop_with_no_port(llama, expected, monkeypatch):
    async def cell():
        for name in "bind", "connect":
            monkeypatch.setattr(socket.socket, name, None, raising=False)
        with Client(model=str(llama), **SMALL) as blocking:
            assert blocking.score(*PAIR.values()).sum == expected
        async with AsyncClient(model=llama, **SMALL) as own:
            assert (await own.score(*PAIR.values())).sum == expected
            bias = {"max_tokens": 2, "logit_bias": {IDS[-1]: 100}}
            assert (
                "".join([x.text async for x in own.generate_stream("Hi", **bias)]) == " Paris" * 2
            )
        with pytest.raises(RuntimeError, match="the client is closed"):
            await own.tokenize("Hi")

    asyncio.run(cell())


def test_the_options_of_serve_apply(llama, client, repository, expected):
    assert {*ModelOptions.__annotations__} == {*launch.OPTIONS, "model_repository"}
    usual = client.score_batch([PAIR])
    with Client(model=llama, precision="int16", context=np.int64(8), device="cpu", **SMALL) as own:
        scores = own.score_batch([PAIR, {"prompt_ids": [5] * 9, "continuation_ids": [5]}])
    assert scores.stats.model_fingerprint != usual.stats.model_fingerprint
    assert scores[0].sum == pytest.approx(usual[0].sum, abs=0.02)
    assert scores[1].over_ctx
    with Client(model_repository=repository, cache_mb=0, threads=1) as own:
        assert own.score(*PAIR.values()).sum == expected
        assert own.score_batch([PAIR]).stats.tokens_computed == len(IDS) - 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"url": "http://127.0.0.1:1"}, TypeError, "has no url"),
        ({"api_key": "key"}, TypeError, "has no url, api_key"),
        ({"dtype": "float16"}, TypeError, "dtype is not an option: a model's are precision"),
        ({"precision": "fp16"}, ValueError, "'fp16': use one of float32, bfloat16"),
        ({"threads": -1}, ValueError, "threads cannot be -1"),
        ({"cache_mb": "8"}, ValueError, "cache_mb cannot be '8'"),
        ({"model": 5}, ValueError, "model cannot be 5"),
        ({"model": None, "device": "cpu"}, TypeError, "device needs model"),
        ({"device": "tpu"}, LoadError, "the device must be"),
        ({"context": CONTEXT + 1}, LoadError, f"this model's {CONTEXT}"),
    ],
)
def test_a_wrong_option_is_named(llama, options, error, words):
    with pytest.raises(error, match=words):
        Client(**{"model": llama} | options)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_cell_that_runs_again_frees_the_old_model(llama, kind):
    before = set(threading.enumerate())
    own = kind(model=llama, **SMALL)
    assert set(threading.enumerate()) - before
    del own
    gc.collect()
    assert not set(threading.enumerate()) - before


def test_a_call_ends_at_its_timeout_or_when_the_client_is_closed(llama):
    many = [{"prompt_ids": [n] * 300, "continuation_ids": [5]} for n in range(200)]

    async def cell():
        async with AsyncClient(model=llama, timeout=0.001, **SMALL) as own:
            with pytest.raises(UnavailableError, match="did not answer in time"):
                await own.score_batch(many)
        async with AsyncClient(model=llama, **SMALL) as own:
            call = asyncio.create_task(own.generate("Hi", max_tokens=300, logit_bias={2: -100}))
            await asyncio.sleep(0.005)
        with pytest.raises(UnavailableError, match="closed during the call"):
            await call

    asyncio.run(cell())


def test_an_old_repository_says_what_to_do(tmp_path):
    shutil.unpack_archive(HERE / "v1.zip", tmp_path)
    old = Client(model_repository=tmp_path / "packed/repository", **SMALL)
    with old, pytest.raises(NotFoundError, match="build it again"):
        old.tokenize("Hi")


@pytest.mark.thorough
def test_the_server_is_imported_late_and_an_open_client_lets_python_exit(llama):
    program = f"""
import sys, logitree
assert not {{"logitree_server", "logitree_nodes", "pyarrow"}} & set(sys.modules)
clients = [kind(model={str(llama)!r}) for kind in (logitree.Client, logitree.AsyncClient)]
print(clients[0].tokenize("The capital is Paris"))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout == f"{IDS}\n"
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_tokenizing(host, scheme):
    text = "The capital é 😀 " * CONTEXT
    ids = tokenizers.sentencepiece().encode(text).ids
    with Client(host.url(scheme)) as own:
        assert own.tokenize(text) == ids
        assert own.tokenize(text, add_special_tokens=False) == ids[1:]
        assert own.detokenize(np.array(ids[1:])) == text
        assert own.detokenize([]) == ""
        with pytest.raises(InvalidRequestError, match=r"ids\[1\] is 400"):
            own.detokenize([5, 400])
        with pytest.raises(InvalidRequestError, match="text must be a string"):
            own.tokenize(["Hi"])


def test_results_are_a_sequence_and_a_table(client, expected):
    too_long = {"prompt": "Hi " * CONTEXT, "continuation": "Hi", "key": "b"}
    scores = client.score_batch([PAIR | {"top_k": 2}, too_long])
    assert (len(scores), scores[-1].key, scores[:1]) == (2, "b", [next(iter(scores))])
    table = scores.to_arrow()
    assert table["sum"].to_pylist() == [expected, None]
    assert table["key"].to_pylist() == [None, "b"]
    assert table["tokens"][0].as_py() == [" Paris"]
    assert table["top_logprobs"][0][0][1]["id"].as_py() == scores[0].top_logprobs[0][1].id
    assert "verification" not in table.column_names
    assert table.schema.metadata[b"model_fingerprint"].decode() == scores.stats.model_fingerprint
    empty = client.perplexity_batch([]).to_arrow()
    assert (len(empty), empty.schema.field("sum").type) == (0, pa.float64())
    assert math.isnan(client.perplexity_batch([{"text": ""}]).to_arrow()["perplexity"][0].as_py())


@pytest.mark.parametrize(
    ("keys", "cells"),
    [
        ([1, None], [1, None]),
        ([1, "1", 1.5], ["1", '"1"', "1.5"]),
        ([1 << 70], [str(1 << 70)]),
        ([[1], ["a"]], ["[1]", '["a"]']),
    ],
)
def test_keys_of_no_one_type_become_json(client, keys, cells):
    choices = client.choose_batch({"prompt": "I", "choices": [" a"], "key": x} for x in keys)
    assert choices.to_arrow()["key"].to_pylist() == cells


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.spans, self.text, self.inside = set(), [], "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        self.inside = tag == "span"
        self.spans += [dict(attributes)] * self.inside

    def handle_data(self, data):
        self.text += data * self.inside


def test_a_score_shows_as_coloured_tokens_and_text_stays_text(client):
    text = '"><img src=x onerror=alert(1)>&amp; </pre>{0}'
    score = client.score("Hi ", text, top_k=400)
    page = Page(score._repr_html_())
    assert page.text == text
    assert page.tags == {"div", "pre", "span", "class", "style", "title"}
    reds = [float(span["style"].split(",")[3].partition(")")[0]) for span in page.spans]
    by_surprise = [red for _, red in sorted(zip(score.logprobs, reds, strict=True))]
    assert by_surprise == sorted(reds, reverse=True)
    assert len(set(reds)) > 1


def test_markup_in_a_whole_token_or_a_key_stays_text(client):
    too_long = {"prompt": "Hi " * CONTEXT, "continuation": "Hi", "key": "<b>"}
    html = client.score_batch([{"prompt": "Hi", "continuation": "</s><s>"}, too_long])._repr_html_()
    assert (Page(html).text, {"s", "b"} & Page(html).tags) == ("</s><s>", set())


def test_what_else_is_shown(client):
    assert Page(client.score([1], [5, 6])._repr_html_()).text == "5 6 "
    assert client.choose("Hi", [" yes"])._repr_html_() is None
    many = client.score_batch([PAIR] * 23)._repr_html_()
    assert (Page(many).text, "and 3 more" in many) == (" Paris" * 20, True)


def test_a_chat_with_no_continuation_shows_each_turn(client):
    texts = "Hi", "It is", "The capital", "Paris"
    chat = [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(texts)]
    score = client.score(chat)
    assert [turn.message for turn in score.turns] == [1, 3]
    assert Page(html := score._repr_html_()).text == "It is</s>Paris</s>"
    assert html.index("message 1") < html.index("&lt;/s&gt;") < html.index("message 3")
    [turns] = client.score_batch([{"messages": chat}]).to_arrow()["turns"].to_pylist()
    assert [turn["sum"] for turn in turns] == [turn.sum for turn in score.turns]
    with pytest.raises(InvalidRequestError, match="continuation is missing"):
        client.score("Hi")
