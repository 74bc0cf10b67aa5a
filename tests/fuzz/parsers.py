"""Atheris on the parsers that we wrote. Each must read its input or refuse it, and never crash."""

import io
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import msgspec
import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

with atheris.instrument_imports(include=["logitree", "logitree_nodes", "logitree_server"]):
    from logitree import InvalidRequestError, TooLargeError
    from logitree.core.fields import declared
    from logitree.core.routes import ROUTES, cut
    from logitree.core.routes.choose import ChoiceRequest
    from logitree_cli.jobs.readers import read_rows
    from logitree_cli.jobs.readers.rows import Reading
    from logitree_nodes import InputError, Request
    from logitree_nodes.generation.options import read_options
    from logitree_nodes.runtime.card import Card
    from logitree_nodes.text.prompts import PromptReader
    from logitree_server.host.tensor_spec import TensorSpec
    from logitree_server.protocol import bodies, generate, grpc_messages, rest_messages
    from logitree_server.settings import Limits

from tests.support.checkpoints import TEMPLATE

LIMITS = Limits()
PROMPTS = PromptReader(Card(vocabulary=400, context=320, chat_template=TEMPLATE))
KNOWN = frozenset(name for route in ROUTES for name in declared(route.request))
READING = Reading(required=[["prompt"]], known=KNOWN, text_field="prompt")
INPUTS = {"text_input": "BYTES", "messages": "BYTES", "logit_bias": "BYTES", "max_tokens": "INT64"}
MODEL = SimpleNamespace(
    name="generate",
    version="1",
    decoupled=True,
    inputs={name: TensorSpec(datatype, (1,)) for name, datatype in INPUTS.items()},
)


def kserve_rest(data):
    head = data.partition(b"\0")[0]
    rest_messages.decode(data.replace(b"\0", b"", 1), str(len(head)), LIMITS)


def kserve_grpc(data):
    with suppress(DecodeError):
        grpc_messages.decode(service_pb2.ModelInferRequest.FromString(data), LIMITS)


def generation(data):
    request, _ = generate.decode(MODEL, data, LIMITS, stream=False)
    if all(array.shape == (1,) for array in request.inputs.values()):  # As the host checks.
        PROMPTS.read(read_options(request, 400).prompt)


def json_request(data):
    with suppress(TooLargeError):
        Limits(max_requests=2).check_list(data)
    raw = bodies.decode_json(data, msgspec.json.Decoder(msgspec.Raw), LIMITS)
    for route in ROUTES:
        with suppress(InvalidRequestError):
            for call in cut([route.request.parse(raw)]):
                if (inputs := call.inputs()).keys() & {"parts", "messages"}:
                    PROMPTS.row(inputs, 0)


def file(suffix):
    def read(data):
        for _, fields, *_ in read_rows(io.BufferedReader(io.BytesIO(data)), suffix, READING):
            with suppress(InvalidRequestError):
                ChoiceRequest.parse(fields)
                msgspec.json.encode(fields)

    return read


CHAT = [{"role": "user", "content": [" a", {"text": "b ", "isolated": True}, {"ids": [1]}]}]
ROW = {
    "prompt": ["a", {"ids": [5.0]}],
    "continuation": "b",
    "choices": ["c"],
    "text": "d",
    "top_k": 1,
}
TENSOR = {"name": "x", "datatype": "BYTES", "shape": [1]}
SEEDS = {
    kserve_rest: [
        {"inputs": [TENSOR | {"datatype": "FP16", "shape": [1, 2], "data": [[1, 2.5]]}]},
        json.dumps({"inputs": [TENSOR | {"parameters": {"binary_data_size": 5}}]}).encode()
        + b"\0\1\0\0\0a",
    ],
    kserve_grpc: [
        service_pb2.ModelInferRequest(
            inputs=[TENSOR], raw_input_contents=[b"\1\0\0\0a"]
        ).SerializeToString(),
        grpc_messages.encode_request(
            "m", Request({"x": np.ones((1, 2), bool)}, {"p": 1})
        ).SerializeToString(),
    ],
    generation: [
        {"messages": CHAT, "parameters": {"max_tokens": 3, "logit_bias": {"1": 2}, "stop": "a"}}
    ],
    json_request: [ROW, {"messages": CHAT, "choices": ["a"], "chat_template_kwargs": {"a": 1}}],
    file(".csv"): [
        b"Title\nprompt;choices;top_k;choice_1\n\"a\nb\";['c'];1;\n",
        "prompt\né".encode("utf-16"),
    ],
    file(".json"): [ROW, [ROW], {"requests": [ROW]}, {"prompt": "a", "choice_1": "b"}],
    file(""): [b"prompt\tkey\n\xe9\t1\n"],
}
PARSERS = list(SEEDS)


def one_input(data):
    with suppress(InvalidRequestError, TooLargeError, InputError):
        PARSERS[data[0] % len(PARSERS) if data else 0](data[1:])


with tempfile.TemporaryDirectory() as corpus:
    for index, seeds in enumerate(SEEDS.values()):
        for number, seed in enumerate(seeds):
            data = seed if isinstance(seed, bytes) else json.dumps(seed).encode()
            Path(corpus, f"{index}-{number}").write_bytes(bytes([index]) + data)
    Path("build").mkdir(exist_ok=True)
    flags = (
        "-max_total_time=180",
        "-timeout=10",
        "-artifact_prefix=build/",
        "-verbosity=0",
        "-print_final_stats=1",
    )
    atheris.Setup([sys.argv[0], corpus, *flags, *sys.argv[1:]], one_input)
    atheris.Fuzz()
