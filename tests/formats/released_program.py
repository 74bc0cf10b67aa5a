"""A program written against commit 0e082e7, which must run unchanged on every later release.

python released_program.py HTTP_URL GRPC_URL FOLDER, with `logitree` on the path. It prints the
log-probability of " Paris". Never edit it to make a test pass.
"""

import asyncio
import importlib
import json
import math
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import msgspec
import numpy as np
import tritonclient.grpc as triton

import logitree
import logitree_nodes
from logitree import AsyncClient, Client, InvalidRequestError, Joined, Span

http, grpc, folder = sys.argv[1:]
PROMPT, CHOICES = "The capital is", [" Paris", " yes"]
ROW = {"prompt": PROMPT, "continuation": " Paris"}

NAMES = """ApiChoice ApiChooser AsyncApiChooser AsyncClient AsyncDetokenizer Candidate Choice
Choices Client Composite DependencyError Detokenizer Generation GenerationStats Handle
HandleCancelledError InvalidRequestError Joined LogitreeError NotFoundError OverloadedError
Perplexities Perplexity Score Scores ServerError Span Stats Token TooLargeError UnauthorizedError
UnavailableError Verification"""
NODE_NAMES = "IncrementalDetokenizer InputError ModelError Node Request Setup Tensors triton_model"
IN_REPOSITORIES = """choice.tokenizer:ChoiceTokenizer choice.chooser:Chooser
stream_detokenizer:StreamDetokenizer detokenizer:Detokenizer generator:Generator logits:Logits
perplexity:Perplexity scorer:Scorer tokenizer:Tokenizer vocabulary:Vocabulary"""

assert set(NAMES.split()) <= vars(logitree).keys()
assert set(NODE_NAMES.split()) <= vars(logitree_nodes).keys()
for module, name in (entry.split(":") for entry in IN_REPOSITORIES.split()):
    node = getattr(importlib.import_module(f"logitree_nodes.{module}"), name)
    assert issubclass(node, logitree_nodes.Node) and logitree_nodes.triton_model(node)


def post(path, body):
    with urlopen(Request(http + path, json.dumps(body).encode())) as reply:
        return json.load(reply)


def close(a, b):
    return math.isclose(a, b, abs_tol=1e-5)


ids = post("/tokenize", {"prompt": PROMPT})["tokens"]
with Client(grpc, timeout=60, retries=0, api_key=None, ca_cert=None) as client:
    score = client.score(PROMPT, " Paris", top_k=2, boundary="joint", add_bos=None, cache=False)
    assert (score.i, score.key, score.tokens) == (0, msgspec.UNSET, [" Paris"])
    assert score.prompt_tokens == len(ids) and score.logprobs == [score.sum]
    assert isinstance(score.top_logprobs[0][1], logitree.Candidate)
    assert close(client.score(np.array(ids), score.continuation_ids, cache_salt="a").sum, score.sum)

    scores = client.score_batch([ROW | {"key": 7, "label": 1}])
    assert isinstance(scores, logitree.Scores) and scores.ignored_fields == ("label",)
    assert [x.key for x in scores] == [7] and (scores.stats + logitree.Stats()) == scores.stats
    try:
        client.score_batch([ROW, ROW | {"temperature": 0}])
        sys.exit("a temperature of 0 was taken")
    except InvalidRequestError as error:
        assert error.index == 1 and error.cause.startswith("temperature")

    choice = client.choose(PROMPT, CHOICES, method="sum")
    assert close(choice.scores[0], score.sum) and choice.choice == CHOICES[choice.index]
    assert client.choose_batch([{"prompt": PROMPT, "choices": CHOICES}]).results == [choice]
    whole = client.perplexity(PROMPT, window=8, stride=4)
    assert close(math.log(whole.perplexity), -whole.sum / whole.token_count)

    parts = [Span("The capital", isolated=True), Joined(" ", "is")]
    checked = client.score(parts, " Paris", verify=True)
    assert checked.isolated and isinstance(checked.verification, logitree.Verification)
    assert client.score([{"role": "user", "content": "Hi"}], " yes").sum < 0
    assert client.preload([parts]).tokens_requested

    options = {"max_tokens": 3, "temperature": 0.5, "top_k": 9, "top_p": 0.9, "seed": 1}
    options |= {"stop": ["never"], "logit_bias": {5: -1e9}, "top_logprobs": 1}
    made = client.generate(PROMPT, **options)
    assert "".join(piece.text for piece in client.generate_stream(PROMPT, **options)) == made.text
    assert isinstance(made.stats, logitree.GenerationStats) and made.tokens[0].top_logprobs
    lazy = client.lazy_generate(PROMPT, **options), client.lazy_choose(PROMPT, CHOICES)
    assert client.gather(*lazy)[1] == choice and lazy[0].text() == made.text
    assert client.complete([PROMPT])[0].startswith(PROMPT)
    decoder = client.detokenizer(ids, skip_special_tokens=True)
    assert decoder.push(score.continuation_ids) + decoder.flush() == " Paris"


async def awaited():
    async with AsyncClient(http) as client:
        return await client.score(PROMPT, " Paris")


assert close(asyncio.run(awaited()).sum, score.sum)

pair = {"prompt_ids": ids, "continuation_ids": score.continuation_ids}
[reply] = post("/score", {"requests": [pair]})["results"]
assert close(msgspec.convert(reply, logitree.Score).sum, score.sum)
echo = {"prompt": PROMPT + " Paris", "echo": True, "logprobs": 0, "max_tokens": 0}
assert close(
    post("/v1/completions", echo)["choices"][0]["logprobs"]["token_logprobs"][-1], score.sum
)

tensors = [
    triton.InferInput(name, [1, len(row)], "INT64").set_data_from_numpy(np.array([row]))
    for name, row in pair.items()
]
stock = triton.InferenceServerClient(grpc.removeprefix("grpc://"))
assert close(stock.infer("score_ids", tensors).as_numpy("sum")[0, 0], score.sum)

Path(folder, "rows.csv").write_text(f"Question;id\n{PROMPT};007\n")
flags = ["--column", "prompt=Question", "--choices", *CHOICES, "--method", "sum", "--url", http]
subprocess.run(
    ["logitree", "choose", "rows.csv", *flags, "-o", "out.jsonl"], cwd=folder, check=True
)
row = json.loads(Path(folder, "out.jsonl").read_text())
assert (row["id"], row["index"], row["format_version"]) == ("007", choice.index, 1)

print(score.sum)
