"""Two models on every route and in the clients, and a swap in the middle of a reply."""

import json
import shutil

import httpx
import pytest

from logitree import Client, NotFoundError
from tests.support import oracle, servers

IDS = {"prompt_ids": [1, 30, 31], "continuation_ids": [40, 41]}
TEXTS = {"prompt": "The capital is", "continuation": " Paris"}
GREEDY = {"temperature": 0, "max_tokens": 5}
BODIES = {
    "/score": {"requests": [IDS]},
    "/score/text": {"requests": [TEXTS]},
    "/choose": {"requests": [{"prompt": "Hi", "choices": [" yes", " no"]}]},
    "/perplexity": {"requests": [{"text": "The capital is Paris"}]},
    "/v1/rerank": {"query": "capital", "documents": ["Paris", "yes"]},
    "/rerank": {"query": "capital", "texts": ["Paris", "yes"]},
    "/v1/completions": {"prompt": "Hi", "echo": True, "logprobs": 1, **GREEDY},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], **GREEDY},
    "/tokenize": {"prompt": "The capital is"},
    "/detokenize": {"tokens": [290, 291, 292]},
}


@pytest.fixture(scope="module")
def both(llama, gpt2):
    """The model of the `server` fixture comes second, so no default can give its answers."""
    with servers.embedded(f"first={gpt2}", f"second={llama}") as running:
        yield running


def content(response):
    """Less what differs from one call, or one name, to the next."""
    if isinstance(reply := response.json(), dict):
        reply = {k: v for k, v in reply.items() if k not in ("id", "created", "model", "stats")}
    return response.status_code, reply


@pytest.mark.parametrize("path", BODIES)
def test_a_body_picks_its_model(both, server, path):
    def ask(**model):
        return both.post(path, json=BODIES[path] | model)

    alone = content(server.post(path, json=BODIES[path]))
    assert content(ask(model="second")) == alone and alone[0] == 200
    assert content(ask()) == content(ask(model=None)) == content(ask(model="first")) != alone
    unknown = ask(model="third")
    assert unknown.status_code == 404 and "first, second" in unknown.text
    assert ask(model=["second"]).status_code == 400
    if path.startswith("/v1/"):
        assert ask(model="second").json()["model"] == "second"


def test_a_server_of_one_model_takes_any_name(server):
    for name in "another", 5, {"a": [1]}:
        reply = server.post("/score", json={"requests": [IDS], "model": name})
        assert reply.json()["ignored_fields"] == ["model"] and reply.json()["results"][0]["sum"] < 0


def test_each_model_is_listed_and_described(both, server):
    def get(path, of=both):
        return httpx.get(of.url() + path)

    assert [card["id"] for card in get("/v1/models").json()["data"]] == ["first", "second"]
    assert get("/v1/models/second").json()["id"] == "second"
    alone = get("/tokenizer_info", server).json()
    assert get("/tokenizer_info?model=second").json() == alone != get("/tokenizer_info").json()
    assert {get(x).status_code for x in ("/v1/models/third", "/tokenizer_info?model=third")} == {404}


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_client_picks_its_model(both, server, llama, scheme):
    def answers(client):
        stream = client.detokenizer()
        pieces = [piece.text for piece in client.generate_stream("Hi", **GREEDY)]
        return client.score(*TEXTS.values()), pieces, stream.push([290]) + stream.flush()

    with Client(both.url(scheme), model="second") as second, Client(server.url()) as alone:
        expected = oracle.score_pair(llama, *IDS.values())["sum"]
        assert second.score(*IDS.values()).sum == pytest.approx(expected, abs=2e-4)
        assert answers(second) == answers(alone)
    with Client(both.url(scheme), model="third") as third:
        for call in lambda: third.score(*IDS.values()), lambda: third.generate("Hi"):
            with pytest.raises(NotFoundError, match="third"):
                call()
    with pytest.raises(ValueError, match="the NAME of a served model"):
        Client(both.url(scheme), model="org/name")


def test_metrics_count_a_model_with_two_names_once(both):
    def calls():
        own = both.metrics().items()
        return sum(x for key, x in own if key[0] == "logitree_model_calls_total" and "_ids" in key[1])

    before = calls()
    for name in "first", "second", None:
        both.post("/score", json={"requests": [IDS], "model": name})
    assert calls() - before == 3
    lines = httpx.get(f"{both.url()}/metrics").text.splitlines()
    series = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
    assert len(series) == len(set(series))


WAITS = """
import time
from logitree_nodes import triton_model

class Waits(TritonPythonModel.node_class):
    def submit(self, request, reply):
        if "text" in request.inputs and request.inputs["text"][0, 0] == b"Wait here":
            (self.setup.folder.parents[2] / "waiting").touch()
            while not (self.setup.folder.parents[2] / "open").exists():
                time.sleep(0.01)
        super().submit(request, reply)

TritonPythonModel = triton_model(Waits)
"""
