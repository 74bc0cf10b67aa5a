"""Generation on both hosts, over gRPC and server-sent events."""

import asyncio
import json
import queue
import re
import shutil

import httpx
import numpy as np
import pytest

from logitree import AsyncClient, Client, InvalidRequestError
from tests.support import oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT
from tests.support.kserve import connect, strings

TOKENIZER = tokenizers.sentencepiece()
PROMPTS = ["The capital is", "Hi", "I like basketball " * 20, ""]
UNKNOWN, START, END = 0, 1, 2
GO_ON = {END: -100}
PATH = "/v2/models/generate"


@pytest.fixture(params=["http", "grpc"])
def client(request, host):
    with Client(host.url(request.param)) as client:
        yield client


def expected(llama, prompt, count):
    ids = TOKENIZER.encode(prompt).ids
    new = oracle.greedy(llama, ids, count, never=(UNKNOWN, START), bias=GO_ON)
    return new, TOKENIZER.decode(ids + new)[len(TOKENIZER.decode(ids)) :]


def only(name):
    return {TOKENIZER.token_to_id(name): 100}


def test_greedy_generations_at_once_equal_fresh_passes(host, llama):
    async def all_at_once():
        async with AsyncClient(host.url("grpc")) as client:
            options = {"temperature": 0, "logit_bias": GO_ON}
            calls = [client.generate(p, max_tokens=9 + len(p), **options) for p in PROMPTS[:2]]
            calls += [client.generate(p, max_tokens=9, cache=False, **options) for p in PROMPTS[2:]]
            return await asyncio.gather(*calls)

    for prompt, result in zip(PROMPTS, asyncio.run(all_at_once()), strict=True):
        ids, text = expected(llama, prompt, len(result.tokens))
        assert ([token.id for token in result.tokens], result.text) == (ids, text)
        assert (result.finish_reason, len(ids) >= 9) == ("length", True)
        assert result.prompt_tokens == len(TOKENIZER.encode(prompt))
        assert result.stats.tokens_computed <= result.prompt_tokens + len(ids) - 1


def test_a_stream_is_the_whole_generation_in_pieces_and_a_seed_repeats_it(client):
    options = {"max_tokens": 40, "seed": -5, "top_p": 0.9, "top_k": 300, "logit_bias": GO_ON}
    whole, pieces = client.generate("Hi", **options), list(client.generate_stream("Hi", **options))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.tokens] == whole.tokens
    assert [piece.finish_reason for piece in pieces] == [None] * 39 + ["length"]
    assert client.generate("Hi", **options | {"seed": 6}).text != whole.text
    score = client.score(TOKENIZER.encode("Hi").ids, [token.id for token in whole.tokens])
    assert [token.logprob for token in whole.tokens] == score.logprobs


@pytest.mark.parametrize("kind", ["embedded", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_logits_model_that_takes_no_pairs_gives_whole_rows(repository, llama, tmp_path, kind):
    for name in "logits", "generate":
        shutil.copytree(repository / name, tmp_path / name)
    config = tmp_path / "logits/config.pbtxt"
    config.write_text(re.sub(r'.*name: "(prompt|continuation)_.*\n', "", config.read_text()))
    flags = ["--model-repository"] * (kind == "embedded")
    with getattr(servers, kind)(*flags, tmp_path) as host, Client(host.url("grpc")) as client:
        result = client.generate("Hi", max_tokens=5, temperature=0, logit_bias=GO_ON)
        assert result.text == expected(llama, "Hi", 5)[1]
        assert host.log.read_text().count("takes no pairs") == 1


def test_only_the_end_token_of_the_banned_ones_is_generated(client):
    ended = client.generate("Hi", logit_bias={UNKNOWN: 100, START: 100, END: 60})
    assert (ended.text, ended.finish_reason) == ("", "eos_token")
    assert [(token.id, token.special) for token in ended.tokens] == [(END, True)]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("es y", " y", "stop_sequence"),
        (["nothing", "s yes y"], " ye", "stop_sequence"),
        (" yes", "", "stop_sequence"),
        ("yes yes yes!", " yes yes yes", "length"),
    ],
)
def test_no_part_of_a_stop_string_leaks(client, stop, text, reason):
    options = {"max_tokens": 3, "stop": stop, "logit_bias": only("▁yes")}
    for pieces in [client.generate("Hi", **options)], list(client.generate_stream("Hi", **options)):
        assert "".join(piece.text for piece in pieces) == text
        assert "".join(token.text for piece in pieces for token in piece.tokens) == text
        assert pieces[-1].finish_reason == reason


def test_the_ends_of_the_range_of_lengths(client):
    assert client.generate("Hi", max_tokens=0).tokens == []
    assert [piece.text for piece in client.generate_stream("Hi", max_tokens=0)] == [""]
    full = client.generate(" yes" * (CONTEXT - 5), max_tokens=10**9, logit_bias=GO_ON)
    assert (full.prompt_tokens + len(full.tokens), full.finish_reason) == (CONTEXT + 1, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"max_tokens": 1.5}, "max_tokens must be an integer"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"stop": [""]}, r"stop\[0\]"),
        ("Hi", {"logit_bias": {400: 1}}, "the id 400"),
        ("Hi", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("Hi", {"logit_bias": {3: float("inf")}}, "logit_bias"),
        (" yes" * CONTEXT, {}, f"the model takes {CONTEXT}"),
    ],
    ids=range(9),
)
def test_bad_options_are_refused_by_name(client, prompt, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        client.generate(prompt, **options)


def test_many_refusals_end_no_server(front):
    """With `triton_grpc_error`, Triton crashes after 15 to 70 of them."""
    body = {"text_input": "a b " * CONTEXT}
    with httpx.Client(base_url=front.url()) as http:
        assert {http.post(f"{PATH}/generate", json=body).status_code for _ in range(200)} == {400}


def test_stock_tritonclient_on_a_stream(host, llama):
    inputs = {
        "text_input": np.array([b"The capital is"], object),
        "temperature": np.array([0.0]),
        "logit_bias": np.array([json.dumps(GO_ON).encode()], object),
    }
    received, texts, finals = queue.Queue(), {"whole": [], "pieces": []}, 0
    with connect(host) as kserve:
        kserve.client.start_stream(lambda result, error: received.put(result or error))
        for name in texts:
            sent = kserve.inputs(inputs | {"stream": np.array([name == "pieces"])})
            kserve.client.async_stream_infer(
                "generate", sent, request_id=name, parameters={"max_tokens": 30}
            )
        while finals < 2:
            result = received.get(timeout=30)
            texts[result.get_response().id] += strings(result.as_numpy("text_output"))
            finals += result.get_response().parameters["triton_final_response"].bool_param
    assert (
        texts["whole"] == ["".join(texts["pieces"])] == [expected(llama, "The capital is", 30)[1]]
    )
    assert len(texts["pieces"]) > 1


def test_the_generate_routes(host):
    bias = json.dumps(only("▁yes"))
    body = {"text_input": "Hi", "parameters": {"max_tokens": 2, "logit_bias": bias}}
    assert host.post(f"{PATH}/generate", json=body).json() == {
        "model_name": "generate",
        "model_version": "1",
        "text_output": " yes yes",
        "finish_reason": "length",
    }
    response = host.post(f"{PATH}/generate_stream", json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    events = [
        json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]
    ]
    assert [event["text_output"] for event in events] == [" yes", " yes"]
    refused = host.post(f"{PATH}/generate", json=body | {"max_new_tokens": 5})
    assert refused.status_code == 400 and "no parameter 'max_new_tokens'" in refused.text


def test_the_embedded_host_follows_the_generate_specification(server):
    parameters = {"stop": ["s yes y"], "logit_bias": only("▁yes"), "details": True, "seed": None}
    body = {"id": "mine", "text_input": "Hi", "parameters": parameters}
    whole = server.post(f"{PATH}/versions/1/generate", json=body).json()
    assert (whole["id"], whole["details"]["finish_reason"]) == ("mine", "stop_sequence")
    assert [token["text"] for token in whole["details"]["logprobs"]] == [" ye", "", ""]
    events = server.post(f"{PATH}/generate_stream", json=body).text.split("\n\n")[:-1]
    details = [json.loads(event.removeprefix("data: "))["details"] for event in events]
    assert [own["token"] for own in details] == whole["details"]["logprobs"]
    assert [own["finish_reason"] for own in details] == [None, None, "stop_sequence"]
    at_the_top = server.post(f"{PATH}/generate", json={"text_input": "Hi", **parameters}).json()
    assert at_the_top["details"]["logprobs"] == whole["details"]["logprobs"]
    for bad in {"stream": True, "stop": "!"}, {"max_tokens": "5"}, {"stop": [1]}, {"other": []}:
        sent = {"text_input": "Hi", "logit_bias": only("▁yes")} | bad
        assert server.post(f"{PATH}/generate", json=sent).status_code == 400


def test_the_embedded_host_answers_a_unary_call(server):
    bias = json.dumps(only("▁yes")).encode()
    inputs = {"text_input": np.array([b"Hi"], object), "logit_bias": np.array([bias], object)}
    with connect(server) as kserve:
        outputs = kserve.infer("generate", inputs, parameters={"max_tokens": 2})
    assert strings(outputs["text_output"]) == [" yes yes"]


def test_a_caller_that_hangs_up_stops_costing_work(request, client, host):
    """What the server went on to generate is in its cache, where a score finds it."""
    salt, yes = request.node.name, TOKENIZER.token_to_id("▁yes")
    if salt.endswith("[triton-http]"):
        pytest.skip("this Triton does not notice that an HTTP caller has gone")
    stream = client.generate_stream("", max_tokens=CONTEXT, logit_bias={yes: 100}, cache_salt=salt)
    next(stream)
    stream.close()
    client.generate(
        "", max_tokens=CONTEXT, logit_bias={yes: 100}
    )  # As long as it would have taken.
    probe = {"prompt_ids": [START] + [yes] * (CONTEXT - 1), "continuation_ids": [yes]}
    assert client.score_batch([probe | {"cache_salt": salt}]).stats.tokens_computed > CONTEXT / 4
