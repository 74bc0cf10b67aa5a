"""A real server's model is swapped under its callers."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer

from logitree_cli.main import main
from tests.support import oracle, repositories, servers
from tests.support.kserve import connect, text_tensors

CALLERS, SWAPS = 32, 20
PROMPT, ANSWER = "The capital is", " Paris"
KINDS = "Logits", "InferenceSession", "PairEncoder"
CENSUS = f"""
import gc, sys, threading, numpy
loaded = sum(thread.name in ("logits", "retirement") for thread in threading.enumerate())
gc.unfreeze()  # Or those of the start are not listed.
kinds = [type(x).__name__ for x in gc.get_objects()]
gc.freeze()
return {{"y": numpy.float32([[loaded, *map(kinds.count, {KINDS}), sys.getallocatedblocks()]])}}
"""
OF_THE_BUILD = 'parameters { key: "model_dir" value { string_value: "." } }'
GATE = """
from pathlib import Path
root = Path(__file__).parents[2]
while (root / ".shut").exists():
    (root / ".waiting").touch()
    time.sleep(0.005)
(root / ".waiting").unlink(missing_ok=True)
"""


def scores(kserve, _):
    outputs = kserve.infer("m.score_text", text_tensors([(PROMPT, ANSWER)]), "sum", "tokens")
    return outputs["sum"].item(), *outputs["tokens"].ravel()


def perplexity(_, http):
    [result] = http.post("/perplexity", json={"requests": [{"text": PROMPT + ANSWER}]}).json()[
        "results"
    ]
    return result["sum"], result["token_count"]


def echo(_, http):
    """It takes a call for the prompt's ids, one for its scores, and a generation."""
    body = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 2, "temperature": 0}
    return json.dumps(http.post("/v1/completions", json=body).json()["choices"])


def stream(_, http):
    body = {"text_input": PROMPT, "max_tokens": 4, "temperature": 0}
    lines = http.post("/v2/models/generate/generate_stream", json=body).text.split("\n\n")
    return "".join(json.loads(x.removeprefix("data: "))["text_output"] for x in lines if x)


CALLS = scores, perplexity, echo, stream


def census(server, kserve):
    """Once the old models have gone: objects, Python's blocks, and the system's own counts."""
    counts = [0]
    while counts[0] != 1:
        counts = kserve.infer("census", {"x": np.zeros((1, 1), np.float32)})["y"][0].tolist()
    process = Path(f"/proc/{server.process.pid}")
    threads, maps = len(list((process / "task").iterdir())), (process / "maps").read_text()
    assert "onnx.data" not in maps
    return dict(zip(KINDS, counts[1:-1], strict=True)), counts[-1], threads


def test_twenty_swaps_under_thirty_two_callers_and_sigterm_during_another(llama, gpt2, tmp_path):
    def put(checkpoint, *flags):
        assert main(["build", f"m={checkpoint}", "--out", str(tmp_path), *flags]) == 0

    def begin_load(checkpoint):
        """It waits at its last node."""
        put(checkpoint, "--update")
        (tmp_path / ".shut").touch()
        loading = pool.submit(kserve.client.load_model, "m")
        while not ((tmp_path / ".waiting").exists() or loading.done()):
            time.sleep(0.005)
        return loading

    def swap_under_calls(checkpoint):
        loading, swapped = begin_load(checkpoint), threading.Event()
        callers = [pool.submit(call_until, n, checkpoint, swapped) for n in range(CALLERS)]
        (tmp_path / ".shut").unlink()
        try:
            loading.result()
        finally:
            swapped.set()
        assert alone[scores, scores(kserve, http)] == checkpoint
        return {model for caller in callers for model in caller.result()}

    def call_until(number, checkpoint, swapped):
        call, answered = CALLS[number] if number < len(CALLS) else scores, []
        while not (answered and swapped.is_set()):
            answered.append(alone[call, call(kserve, http)])  # A failed or mixed one raises here.
            if answered[-1] == checkpoint:
                swapped.set()
        return answered

    put(llama)
    repositories.node(tmp_path, "census", CENSUS)
    gate = repositories.node(tmp_path, "wait", config=OF_THE_BUILD) / "model.py"
    gate.write_text(gate.read_text() + GATE)
    flags = "--model-repository", tmp_path, "--model-control=explicit", "--cache-mb=1"
    flags += ("--grace-seconds=1",)
    alone = {}
    with (
        servers.embedded(*flags, "--threads=2", "--log-level=warning") as server,
        connect(server) as kserve,
        httpx.Client(base_url=server.url(), timeout=600, verify=False) as http,
        ThreadPoolExecutor(CALLERS + 1) as pool,
    ):
        for checkpoint in llama, gpt2:
            put(checkpoint, "--update")
            kserve.client.load_model("m")
            alone |= {(call, call(kserve, http)): checkpoint for call in CALLS}
            assert scores(kserve, http)[0] == pytest.approx(expected(checkpoint), abs=1e-4)
        answered = [swap_under_calls(llama), swap_under_calls(gpt2)]
        objects, blocks, threads = census(server, kserve)
        answered += map(swap_under_calls, [llama, gpt2] * (SWAPS // 2 - 1))
        objects_after, blocks_after, threads_after = census(server, kserve)

        endless = begin_load(llama)
        server.process.terminate()
        assert server.process.wait(60) == 0 and endless.exception()

    assert len(alone) == 2 * len(CALLS) and {llama, gpt2} in answered
    assert objects_after == objects == {"Logits": 1, "InferenceSession": 2, "PairEncoder": 1}
    # A model has 16 threads. The pools of gRPC and asyncio, and some bounded caches, may fill up.
    assert threads_after < threads + 16 and blocks_after < 1.1 * blocks


def expected(checkpoint):
    ids = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(PROMPT + ANSWER).ids
    return oracle.score_pair(checkpoint, ids[:-1], ids[-1:])["sum"]
