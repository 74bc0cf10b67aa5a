import asyncio
import re
import subprocess
import sys
import time

import pytest

from logitree import (
    AsyncClient,
    Client,
    DependencyError,
    HandleCancelledError,
    InvalidRequestError,
    Joined,
    Span,
)
from tests.support import checkpoints, servers

GREEDY = {"temperature": 0, "max_tokens": 3}
ENDLESS = {"max_tokens": 10**6, "logit_bias": {2: -1000}}


@pytest.fixture
def client(server):
    with Client(server.url("grpc")) as client:
        yield client


class Shouted:
    def __init__(self, *parts):
        self._parts, self.seen = parts, []

    def parts(self):
        return self._parts

    def render(self, spans):
        self.seen.append(spans)
        return "".join(span.text for span in spans).upper()


def test_a_handle_stands_for_its_text_and_runs_once_when_it_is_needed(client):
    word = client.lazy_choose(asked := Shouted("Hi"), [" yes", " Paris"])
    shouted = Shouted(Joined("It is", word))
    left, right = (client.lazy_generate([word, shouted, end], **GREEDY) for end in "ab")
    unused = client.lazy_generate([word])
    time.sleep(0.2)
    assert not (word.done() or asked.seen)

    results = client.gather(left, right)
    chosen = client.choose("HI", [" yes", " Paris"]).choice
    assert (len(asked.seen), shouted.seen) == (1, [[Span(f"It is{chosen}")]] * 2)
    for result, end in zip(results, "ab", strict=True):
        direct = client.generate([chosen, f"IT IS{chosen.upper()}", end], **GREEDY)
        assert result.tokens == direct.tokens
    assert client.score([word], " B") == client.score(chosen, " B")
    assert not unused.done()


def test_a_prompt_is_taken_as_it_stood(client):
    prompt = ["Hi"]
    prompt.append(handle := client.lazy_generate(prompt, **GREEDY))
    assert handle.text() == client.generate("Hi", **GREEDY).text


def test_a_failure_reaches_its_dependents_with_its_cause_and_no_others(client):
    good, bad = client.lazy_generate("Hi", **GREEDY), client.lazy_generate("Hi", top_p=7)
    child = client.lazy_generate([good, bad])
    with pytest.raises(DependencyError, match="top_p") as caught:
        client.lazy_choose([child], ["a"]).result()
    with pytest.raises(InvalidRequestError) as origin:
        bad.result()
    assert caught.value.__cause__ is origin.value
    assert client.lazy_generate([good], **GREEDY).result().finish_reason


def test_a_choice_that_was_not_made_is_no_text(client):
    too_long = client.lazy_choose("a " * 999, ["b"])
    with pytest.raises(DependencyError, match="too long"):
        client.generate([too_long])
    assert too_long.result().over_ctx


def test_cancelling(tmp_path):
    model = checkpoints.write_llama(tmp_path, max_position_embeddings=50_000)
    with servers.embedded(model) as server, Client(server.url()) as client:
        needed = client.lazy_generate("Hi", **GREEDY)
        endless, waiting = client.lazy_generate([needed], **ENDLESS), client.lazy_generate("Hi")
        child, abandoned = client.lazy_generate([endless]), client.lazy_generate("a", **ENDLESS)
        with pytest.raises(TimeoutError):
            child.result(timeout=1)
        assert needed.result() and not needed.cancel()
        assert endless.cancel() and waiting.cancel()
        with pytest.raises(DependencyError) as caught:
            child.result()
        assert isinstance(caught.value.__cause__, HandleCancelledError)
        with pytest.raises(HandleCancelledError):
            waiting.result()
        deadline = time.monotonic() + 30
        while client.generate("Hi", **GREEDY).stats.shared_passes:  # Until the server drops it.
            assert time.monotonic() < deadline
        with pytest.raises(TimeoutError):
            abandoned.result(timeout=0.1)
    with pytest.raises(HandleCancelledError, match="closed"):
        abandoned.result(timeout=5)


@pytest.mark.thorough
def test_long_chains_and_deep_prompts_need_no_stack(client):
    good, bad = client.lazy_choose("Hi", ["a"]), client.lazy_choose("Hi", [])
    deep = "Hi"
    for _ in range(sys.getrecursionlimit() + 200):
        good, bad = (client.lazy_choose([handle], ["a"]) for handle in (good, bad))
        deep = Joined([deep])
    assert good.text() == "a"
    with pytest.raises(DependencyError) as caught:
        bad.result()
    assert isinstance(caught.value.__cause__, InvalidRequestError)
    assert client.score(deep, " yes") == client.score("Hi", " yes")


def test_mistakes_are_found_at_once(client):
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="part of itself"):
        client.lazy_generate(loop)
    with pytest.raises(TypeError, match="not float"):
        client.lazy_generate(["a", 1.5])
    with pytest.raises(TypeError, match="not an option"):
        client.lazy_choose("a", ["b"], max_tokens=1)
    with pytest.raises(TypeError, match="no text yet"):
        client.generate(f"{client.lazy_generate('a')}")


def test_a_composite_that_uses_the_client_cannot_hang_it(client):
    class Eager:
        def parts(self):
            return [client.choose("Hi", [" B"]).choice]

    class Waiting(Eager):
        def render(self, spans):
            return client.lazy_generate("Hi").text()

    assert client.score(Eager(), " yes") == client.score(" B", " yes")
    with pytest.raises(RuntimeError, match="must not wait"):
        client.generate(Waiting())


def test_async_handles_and_those_of_another_client(server, client):
    async def run():
        async with AsyncClient(server.url()) as other:
            first = other.lazy_choose([client.lazy_choose("Hi", [" B"])], [" yes"])
            with pytest.raises(RuntimeError, match="await"):
                first.result()
            leaving = asyncio.ensure_future(first)
            await asyncio.sleep(0)
            leaving.cancel()
            unused = other.lazy_generate("Hi")
            values = await other.gather(other.lazy_generate([first], **GREEDY), first)
        with pytest.raises(HandleCancelledError):
            await unused
        return values

    generated, choice = asyncio.run(run())
    assert (choice.choice, generated.tokens) == (" yes", client.generate(" yes", **GREEDY).tokens)


def test_the_example_shares_passes(server):
    command = [sys.executable, servers.ROOT / "examples/summaries.py", server.url("grpc")]
    printed = subprocess.check_output(command, text=True)
    shared = [int(count) for count in re.findall(r"\n  shared (\d+) of", printed)]
    assert len(shared) == 5 and min(shared) > 0
