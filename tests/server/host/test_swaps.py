"""A real server's model is swapped under its callers."""

import json
import threading
from collections import Counter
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
KINDS = "Logits", "InferenceSession", "PairEncoder", "Worker", "Ensemble"
CENSUS = f"""
import gc, sys, threading, numpy
gc.unfreeze()  # Or those of the start are not listed.
kinds = [type(x).__name__ for x in gc.get_objects()]
gc.freeze()
loaded = sum(thread.name in ("logits", "retirement") for thread in threading.enumerate())
return {{"y": numpy.float32([[loaded, *map(kinds.count, {KINDS}), sys.getallocatedblocks()]])}}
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


def test_twenty_swaps_under_thirty_two_callers(llama, gpt2, tmp_path):
    def put(checkpoint, *flags):
        assert main(["build", f"m={checkpoint}", "--out", str(tmp_path), *flags]) == 0

    def swap(checkpoint):
        put(checkpoint, "--update")
        kserve.client.load_model("m")

    def call_until_done(call):
        with connect(server) as own:
            while not done.is_set():
                replies.append((call, call(own, http)))
                done.wait(0.1)  # Or the callers would have the whole of a small machine.

    put(llama)
    repositories.node(tmp_path, "census", CENSUS)
    done, replies, alone = threading.Event(), [], {}
    flags = "--model-repository", tmp_path, "--model-control=explicit", "--cache-mb=1"
    with (
        servers.embedded(*flags, "--threads=2", "--log-level=warning") as server,
        connect(server) as kserve,
        httpx.Client(base_url=server.url(), timeout=600) as http,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        for checkpoint in gpt2, llama:
            swap(checkpoint)
            alone |= {(call, call(kserve, http)): checkpoint for call in CALLS}
            ids = (
                Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(PROMPT + ANSWER).ids
            )
            right = oracle.score_pair(checkpoint, ids[:-1], ids[-1:])["sum"]
            assert scores(kserve, http)[0] == pytest.approx(right, abs=1e-4)
        objects, blocks, threads = census(server, kserve)
        callers = [pool.submit(call_until_done, CALLS[n % len(CALLS)]) for n in range(CALLERS)]
        try:
            for checkpoint in [gpt2, llama] * (SWAPS // 2):
                swap(checkpoint)
                assert alone[scores, scores(kserve, http)] == checkpoint
        finally:
            done.set()
        for caller in callers:
            caller.result()  # A failed call raises here.
        objects_after, blocks_after, threads_after = census(server, kserve)

    assert len(alone) == 2 * len(CALLS) and Counter(replies).keys() == alone.keys()
    assert objects_after == objects and objects["Logits"] == 1
    # One model has 17 threads. gRPC's and asyncio's own pools may have grown by a few.
    print(threads, threads_after, blocks, blocks_after, len(replies), objects)
    assert threads_after < threads + 17 and blocks_after < 1.1 * blocks
