"""Two models on every route and in the clients, and a swap in the middle of a reply."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle, repeat

import pytest

from logitree import AsyncClient, Client, NotFoundError, UnavailableError
from logitree.transport.remote import Transport
from logitree_cli.main import main
from tests.support import oracle, servers
from tests.support.commands import run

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
WAITS = """
import time

class Waits(TritonPythonModel.node_class):
    quick = False

    def submit(self, request, reply):
        if "text" in request.inputs and request.inputs["text"][0, 0] == b"Wait here":
            (self.setup.folder.parents[2] / "waiting").touch()
            while not (self.setup.folder.parents[2] / "open").exists():
                time.sleep(0.01)
        super().submit(request, reply)

TritonPythonModel = triton_model(Waits)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("several")


@pytest.fixture(scope="module")
def both(llama, gpt2, root):
    """The model of the `server` fixture comes second, so no default can give its answers."""
    wiring = shutil.copytree(servers.ROOT / "model_repository", root / "wiring")
    with (wiring / "vocabulary/1/model.py").open("a") as source:
        source.write(WAITS)
    models = f"first={shutil.copytree(gpt2, root / 'first')}", f"second={llama}"
    flags = "--model-repository", wiring, "--model-control=explicit"
    with servers.embedded(*models, *flags) as running:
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
        return of.get(path)

    assert [card["id"] for card in get("/v1/models").json()["data"]] == ["first", "second"]
    assert get("/v1/models/second").json()["id"] == "second"
    alone = get("/tokenizer_info", server).json()
    assert get("/tokenizer_info?model=second").json() == alone != get("/tokenizer_info").json()
    assert {get(x).status_code for x in ("/v1/models/third", "/tokenizer_info?model=third")} == {
        404
    }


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


def test_a_command_picks_its_model(both, server, llama, tmp_path):
    def score(name, of=both):
        return run("score", "--url", of.url(), "--model", name, "-o", tmp_path / name, rows=[IDS])

    assert score("second")[0] == 0
    expected = oracle.score_pair(llama, *IDS.values())["sum"]
    assert json.loads((tmp_path / "second").read_text())["sum"] == pytest.approx(expected, abs=2e-4)
    for of, there in (both, "only first, second"), (server, "and the one that is has no name"):
        status, said = score("third", of)
        assert status == 1 and f"no language model 'third' is loaded, {there}\n" in said


def test_a_batch_that_meets_a_swap_starts_over(both, llama):
    class Swapped(Transport):
        """Each call goes to the next of `names`."""

        async def infer(self, model, inputs, outputs):
            return await super().infer(f"{next(self.names)}.{model}", inputs, outputs)

    async def score(names):
        (host := Swapped(both.url())).names = names
        async with AsyncClient.over(host) as client:
            return await client.score_batch([IDS, TEXTS])

    swapped = asyncio.run(score(chain(["first"] * 3, repeat("second"))))  # Two only check it.
    assert swapped[0].sum == pytest.approx(oracle.score_pair(llama, *IDS.values())["sum"], abs=2e-4)
    assert swapped.results == asyncio.run(score(repeat("second"))).results
    with pytest.raises(UnavailableError, match="two models answered"):
        asyncio.run(score(cycle(["first", "second"])))


def test_metrics_count_a_model_with_two_names_once(both):
    def calls():
        own = both.metrics().items()
        return sum(
            x for key, x in own if key[0] == "logitree_model_calls_total" and "_ids" in key[1]
        )

    before = calls()
    for name in "first", "second", None:
        both.post("/score", json={"requests": [IDS], "model": name})
    assert calls() - before == 3
    lines = both.get("/metrics").text.splitlines()
    series = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
    assert len(series) == len(set(series))


def test_an_unloaded_model_is_gone_from_every_route(both):
    assert both.post("/v2/repository/models/second/unload").status_code == 200
    try:
        for path, body in BODIES.items():
            assert both.post(path, json=body | {"model": "second"}).status_code == 404
        assert [x["id"] for x in both.get("/v1/models").json()["data"]] == ["first"]
        assert not [key for key in both.metrics() if key[-1].startswith("second.")]
    finally:
        assert both.post("/v2/repository/models/second/load").status_code == 200
    assert both.metrics()["logitree_tokens_computed_total", "second.logits"] == 0


def test_no_other_model_stands_in_for_the_default(both):
    assert both.post("/v2/repository/models/first/unload").status_code == 200
    try:
        for path, body in BODIES.items():
            reply = both.post(path, json=body)
            assert reply.status_code == 404 and "set model to one of second" in reply.text
        with Client(both.url()) as client, pytest.raises(NotFoundError) as raised:
            client.perplexity("Hi")
        assert "too old" not in str(raised.value)
    finally:
        assert both.post("/v2/repository/models/first/load").status_code == 200


def test_a_lone_model_keeps_its_id_when_another_joins_it(repository, llama, gpt2, tmp_path):
    folder = shutil.copytree(repository, tmp_path / "repository")
    assert main(["build", f"later={gpt2}", "--out", str(folder), "--update"]) == 0
    with servers.embedded("--model-repository", folder) as both:
        listed = [x["id"] for x in both.get("/v1/models").json()["data"]]
        assert listed == [llama.name, "later"]
        plain, *named, unknown = (
            both.post("/v1/completions", json=BODIES["/v1/completions"] | {"model": name})
            for name in (None, *listed, "third")
        )
    assert [reply.json()["model"] for reply in (plain, *named)] == [llama.name, *listed]
    assert content(plain) == content(named[0]) != content(named[1]) and unknown.status_code == 404


def test_a_stream_ends_on_the_model_that_began_it(both, root, llama, gpt2):
    """It has had the old model's card, and waits for its tokenizer while the swap is made."""

    def streamed(model):
        body = {"model": model, "prompt": "Wait here", "stream": True, "logprobs": 0, **GREEDY}
        events = both.post("/v1/completions", json=body).text.split("\n\n")[:-2]
        return [json.loads(event.removeprefix("data: "))["choices"] for event in events]

    def described(model):
        info = both.get(f"/tokenizer_info?model={model}").json()
        return info, both.get(f"/v1/models/{model}").json()["max_model_len"]

    def swap(checkpoint):
        shutil.rmtree(root / "first")
        shutil.copytree(checkpoint, root / "first")
        assert both.post("/v2/repository/models/first/load").status_code == 200

    (root / "open").touch()
    old, new = streamed("first"), streamed("second")
    assert old and old != new and described("first") != described("second")
    for name in "open", "waiting":
        (root / name).unlink()
    with ThreadPoolExecutor() as pool, Client(both.url("grpc"), model="first") as client:
        before = client.score_batch([IDS]).stats.model_fingerprint
        running = pool.submit(streamed, "first")
        try:
            servers.wait(both.process, both.log, (root / "waiting").exists)
            swap(llama)
        finally:
            (root / "open").touch()
        assert (running.result(), streamed("first")) == (old, new)
        assert described("first") == described("second")
        assert client.score_batch([IDS]).stats.model_fingerprint not in (before, "")
        swap(gpt2)
        assert client.score_batch([IDS]).stats.model_fingerprint == before
