import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.containers.stack import inspected, stack, until
from tests.support import servers

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1500)]

PAIR = {"prompt": "The fox is", "continuation": " in Paris"}
CALLS = {
    "/score/text": PAIR,
    "/score": {"prompt_ids": [1, 30], "continuation_ids": [40]},
    "/choose": {"prompt": "The fox is", "choices": [" here", " in Paris"]},
    "/perplexity": {"text": "The fox is in Paris"},
}
EXPLICIT = {
    "ARGS": "--model-control explicit",
    "TRITON_ARGS": "--model-control-mode=explicit --load-model=*",
}


def answers(server):
    """Each route's results with the fingerprint, or the status of its failure."""
    found = {}
    for path, request in CALLS.items():
        body = (reply := server.post(path, json={"requests": [request]})).json()
        own = reply.is_success and [body["results"], body["stats"]["model_fingerprint"]]
        found[path] = json.dumps(own or reply.status_code)
    body = {"model": "x", "prompt": "The fox", "max_tokens": 3, "temperature": 0}
    reply = server.post("/v1/completions", json=body)
    ranked = server.post("/rerank", json={"query": "A fox", "texts": ["The fox is in Paris"]})
    found["/rerank"] = json.dumps(ranked.json() if ranked.is_success else ranked.status_code)
    return found | {"generate": json.dumps(reply.json().get("choices", reply.status_code))}


def test_the_same_bits_and_no_mixture_in_a_swap_and_unhealthy_with_a_dead_node(
    models, server, gpt2
):
    with servers.embedded(gpt2) as other:
        old, new = answers(server), answers(other)
    with stack(models, "triton", MODEL="/mnt/models/llama", DEVICE="cpu", **EXPLICIT) as both:
        both.up()
        assert answers(both) == old

        update = "build", "/mnt/models/gpt2", "--update", "--out=/tmp/repository"
        both.compose("exec", "triton", "logitree", *update)
        configs = (servers.ROOT / "model_repository").glob("*/config.pbtxt")
        nodes = sorted(x.parent.name for x in configs if '"model_dir"' in x.read_text())
        seen = []
        with ThreadPoolExecutor(1) as threads:
            for node in nodes:
                load = threads.submit(both.post, f"/v2/repository/models/{node}/load")
                while not load.done():
                    seen += answers(both).items()
                load.result().raise_for_status()
        # Triton hides the status of a call that one node makes to another, which gives the 500.
        mixed = {
            (path, x) for path, x in seen if x not in (old[path], new[path], "429", "500", "503")
        }
        assert not mixed and any(x.isdecimal() for _, x in seen)
        assert answers(both) == new

        kill = "kill -9 $(grep -l 'scorer/1/model[.]py' /proc/[0-9]*/cmdline | cut -d/ -f3)"
        both.compose("exec", "triton", "sh", "-c", kill)
        until(lambda: both.health("triton") == "unhealthy", 30)


def test_with_no_gpu_it_stops_with_the_cause(models):
    with stack(models, "triton", MODEL="/mnt/models/llama") as both:
        both.compose("up", "--detach", "triton")
        until(lambda: inspected(both.container("triton"))["RestartCount"])
        assert "started without GPUs" in both.output and both.health("triton") != "healthy"
