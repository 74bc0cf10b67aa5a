"""The workloads as calls of id tensors, packed ahead so that the client takes no time."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from benchmarks import workloads
from benchmarks.gpu import checkpoints
from benchmarks.peers.packing import Pair
from logitree import Client

WORKLOADS = [*workloads.BUILT_IN, "prompts", "long"]

_LONG = 4000  # Tokens of a `long` document.
_FEW = 4  # `prompts` are the documents, with only this many last tokens scored.
_STRIDE = 7919  # A prime, which spreads the tokenizer's few ids over the model's vocabulary.
OUTPUTS = "logprobs", "argmax", "sum", "tokens_requested", "tokens_computed"
_CHANNEL = ("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)
_PATIENCE = 120  # Seconds, after which a server that hangs fails its section.


@dataclass(frozen=True)
class Round:
    seconds: float
    requested: int
    computed: int
    logprobs: np.ndarray  # [calls, scored tokens]


def built_in(shape: checkpoints.Shape, items: int | None = None) -> dict[str, list[Pair]]:
    """One call of each workload. Its copies have other ids, so they share nothing."""

    def moved(ids: list[int], copy: int) -> list[int]:
        return [(token * _STRIDE + copy) % shape.config["vocab_size"] for token in ids]

    work = {
        workload.name: [
            (moved(prompt, copy), moved(continuation, copy))
            for copy in range(shape.copies)
            for prompt, continuation in workload.pairs(items)
        ]
        for workload in workloads.built_in(checkpoints.tokenizer())
    }
    prompts = [(start + text[:-_FEW], text[-_FEW:]) for start, text in work["documents"]]
    tokens = [token for _, text in work["documents"] for token in text]
    starts = range(0, max(len(tokens) - _LONG, 0) + 1, _LONG)
    long = [(work["documents"][0][0], tokens[at : at + _LONG]) for at in starts]
    return work | {"prompts": prompts, "long": long}


def packed(pairs: list[Pair]) -> dict[str, np.ndarray]:
    tensors = {}
    for side, rows in zip(("prompt", "continuation"), zip(*pairs, strict=True), strict=True):
        lengths = np.array([[len(row)] for row in rows], np.int64)
        ids = np.zeros((len(rows), lengths.max()), np.int64)
        ids[np.arange(ids.shape[1]) < lengths] = np.concatenate(rows)
        tensors |= {f"{side}_ids": ids, f"{side}_lengths": lengths}
    return tensors


def salted(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A call that nothing in the cache can answer."""
    shape = tensors["prompt_lengths"].shape
    return tensors | {"cache_salt": np.full(shape, uuid.uuid4().hex.encode(), object)}


def send(address: str, pairs: list[Pair], calls: int = 1, in_flight: int = 1) -> Round:
    """The same call many times, each with a salt of its own."""
    tensors = packed(pairs)
    bodies = [body(salted(tensors)) for _ in range(calls)]
    with (
        grpc.insecure_channel(address, _CHANNEL) as channel,
        ThreadPoolExecutor(in_flight) as threads,
    ):
        grpc.channel_ready_future(channel).result(_PATIENCE)
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        started = time.perf_counter()
        replies = list(threads.map(lambda own: infer(own, timeout=_PATIENCE), bodies))
        seconds = time.perf_counter() - started
    results = [InferResult(service_pb2.ModelInferResponse.FromString(reply)) for reply in replies]
    outputs = {name: np.stack([result.as_numpy(name) for result in results]) for name in OUTPUTS}
    scored = np.arange(tensors["continuation_ids"].shape[1]) < tensors["continuation_lengths"]
    requested, computed = (int(outputs[f"tokens_{x}"].sum()) for x in ("requested", "computed"))
    return Round(seconds, requested, computed, outputs["logprobs"][:, scored])


def generation_rate(address: str, tokens: int) -> float:
    """Of one greedy stream, in tokens a second."""
    options = {"max_tokens": tokens, "temperature": 0, "logit_bias": {0: -1000}, "cache": False}
    with Client(f"grpc://{address}") as client:
        started = time.perf_counter()
        count = sum(1 for _ in client.generate_stream("the ferry left at six", **options))
        return count / (time.perf_counter() - started)


def body(tensors: dict[str, np.ndarray]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name="score_ids")
    for name, array in tensors.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        raw = serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        request.raw_input_contents.append(raw)
    for name in OUTPUTS:
        request.outputs.add(name=name)
    return request.SerializeToString()
