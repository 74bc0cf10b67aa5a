"""A call of any size for each route, and a fresh server to send it to. Lengths are in tokens."""

import random
import time
from contextlib import AbstractContextManager, closing, suppress
from http.client import HTTPConnection
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmarks.subject import Subject
from tests.support import servers


class Call(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str]

    def send(self, connection: HTTPConnection) -> None:
        """Raises unless it is answered. The reply is read, but neither kept nor parsed."""
        connection.request("POST", self.path, self.body, self.headers)
        if (reply := connection.getresponse()).status != 200:
            raise RuntimeError(f"{reply.status} {reply.read().decode()[:200]}")
        while reply.read(1 << 20):
            pass

    def seconds(self, server: servers.Server, most: float | None = None) -> float:
        started = time.perf_counter()
        with (
            closing(HTTPConnection(server.http, timeout=most)) as connection,
            suppress(TimeoutError),
        ):
            self.send(connection)
        return time.perf_counter() - started


class Calls:
    """By default, each is as small as its route allows."""

    def __init__(self, subject: Subject, precision: str) -> None:
        self.subject, self._precision, self._draw = subject, precision, random.Random(0)
        vocabulary = sorted(subject.tokenizer.get_vocab().items())
        words = {f" {name[1:]}": x for name, x in vocabulary if name[0] in "Ġ▁"}
        self._words = [word for word in words if word.isascii() and word[1:].isalpha()]
        self._ids = [words[word] for word in self._words]

    def server(self) -> AbstractContextManager[servers.Server]:
        """With no cache, so that a call takes as long each time."""
        flags = "--cache-mb=0", "--device", self.subject.device, "--precision", self._precision
        return servers.embedded(self.subject.folder, *flags)

    def ids(self, length: int) -> list[int]:
        return self._draw.choices(self._ids, k=length)

    def text(self, length: int) -> str:
        return "".join(self._draw.choices(self._words, k=length))

    def text_of_bytes(self, size: int) -> str:
        piece = self.text(min(size, 100_000))
        return (piece * (size // len(piece) + 1))[:size]

    def score(self, rows: int = 1, prompt: int = 4, continuation: int = 1, top_k: int = 0) -> Call:
        pairs = ((self.ids(prompt), self.ids(continuation)) for _ in range(rows))
        own = [{"prompt_ids": p, "continuation_ids": c, "top_k": top_k} for p, c in pairs]
        return post("/score", requests=own)

    def score_text(
        self, rows: int = 1, prompt: int = 4, continuation: int = 1, top_k: int = 0
    ) -> Call:
        pairs = ((self.text(prompt), self.text(continuation)) for _ in range(rows))
        own = [{"prompt": p, "continuation": c, "top_k": top_k} for p, c in pairs]
        return post("/score/text", requests=own)

    def score_tensors(self, rows: int = 1, prompt: int = 4) -> Call:
        """KServe's binary tensors: one prompt, with an id after it in each row."""
        arrays = {
            "prompt_ids": np.tile(self.ids(prompt), (rows, 1)),
            "continuation_ids": np.array(self.ids(rows))[:, None],
        }
        inputs = [
            {"name": name, "datatype": "INT64", "shape": x.shape}
            | {"parameters": {"binary_data_size": x.nbytes}}
            for name, x in arrays.items()
        ]
        head = msgspec.json.encode({"inputs": inputs})
        headers = {"Inference-Header-Content-Length": str(len(head))}
        return Call("/v2/models/score_ids/infer", b"".join([head, *arrays.values()]), headers)

    def choose(
        self, method: str = "sum", rows: int = 1, prompt: int = 4, choices: int = 2, choice: int = 1
    ) -> Call:
        """Each second choice goes on from the one before, as " No doubt" does from " No"."""

        def request() -> dict[str, Any]:
            starts = (self.text(choice) for _ in range(choices // 2))
            own = [text for start in starts for text in (start, start + self.text(1))]
            return {"prompt": self.text(prompt), "choices": own, "method": method}

        return post("/choose", requests=[request() for _ in range(rows)])

    def choose_number(self, method: str, choices: int, prompt: str = "The number is") -> Call:
        numbers = [f" {number}" for number in range(choices)]
        return post("/choose", requests=[{"prompt": prompt, "choices": numbers, "method": method}])

    def perplexity(self, rows: int = 1, text: int = 4, window: int | None = None) -> Call:
        own = [{"text": self.text(text), "window": window} for _ in range(rows)]
        return post("/perplexity", requests=own)

    def generate(self, prompt: int = 4, tokens: int = 1, top_logprobs: int = 0) -> Call:
        fields = {"text_input": self.text(prompt), "top_logprobs": top_logprobs, "details": True}
        return post("/v2/models/generate/generate", **fields, **self._exactly(tokens))

    def echo(
        self, rows: int = 1, prompt: int = 4, logprobs: int = 1, tokens: int = 0, n: int = 1
    ) -> Call:
        fields = {"prompt": [self.text(prompt) for _ in range(rows)], "logprobs": logprobs, "n": n}
        return post("/v1/completions", **fields, echo=True, **self._exactly(tokens))

    def tokenize(self, size: int = 16) -> Call:
        return post("/tokenize", prompt=self.text_of_bytes(size))

    def detokenize(self, length: int = 4) -> Call:
        return post("/detokenize", tokens=self.ids(length))

    def _exactly(self, tokens: int) -> dict[str, Any]:
        endless = {"logit_bias": {str(self.subject.end_id): -100}, "seed": 0}
        return {"max_tokens": tokens} | (endless if tokens else {})


def post(path: str, **fields: object) -> Call:
    return Call(path, msgspec.json.encode(fields), {})
