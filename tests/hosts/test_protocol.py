"""KServe v2 through stock tritonclient. Every test runs on the embedded host and on Triton."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from logitree import Client
from logitree_nodes.kernels.loader import library
from tests.support import oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT
from tests.support.engine import id_tensors, random_pairs
from tests.support.kserve import PROTOCOLS, connect, strings, text_tensors

BANNED = (0, 1, 2)
PAIRS = [([1, 30, 40], [50, 60, 399]), ([1, 30], [41])]
TEXTS = [("I like basket", "ball🦊"), ("The capital is", " Paris")]
MODELS = sorted(path.name for path in (servers.ROOT / "model_repository").iterdir())


@pytest.fixture(params=PROTOCOLS)
def kserve(request, host):
    with connect(host, request.param) as connection:
        yield connection


@pytest.fixture
def over_grpc(host):
    with connect(host) as connection:
        yield connection


def expected_sums(llama, pairs=PAIRS):
    return pytest.approx([oracle.score_pair(llama, *pair)["sum"] for pair in pairs], abs=2e-4)


def test_health(kserve):
    client = kserve.client
    assert client.is_server_live() and client.is_server_ready()
    assert all(client.is_model_ready(name) for name in MODELS)
    assert client.is_model_ready("logits", "1")
    assert not client.is_model_ready("logits", "2")
    assert not client.is_model_ready("nothing")


def test_metadata_and_config(host):
    with connect(host, "http") as rest, connect(host) as rpc:
        assert "binary_tensor_data" in rest.client.get_server_metadata()["extensions"]
        assert rpc.client.get_server_metadata().version
        assert sorted(model["name"] for model in rest.client.get_model_repository_index()) == MODELS
        assert (
            sorted(model.name for model in rpc.client.get_model_repository_index().models) == MODELS
        )
        metadata = rest.client.get_model_metadata("score_text")
        assert (metadata["platform"], metadata["versions"]) == ("ensemble", ["1"])
        assert metadata["inputs"][0] == {"name": "prompt", "datatype": "BYTES", "shape": [-1, 1]}
        first = rpc.client.get_model_metadata("score_ids").outputs[0]
        assert (first.name, first.datatype, first.shape) == ("logprobs", "FP64", [-1, -1])
        config = rest.client.get_model_config("logits")
        assert (config["input"][0]["dims"], config["input"][0]["data_type"]) == ([-1], "TYPE_INT64")
        assert config["parameters"]["model_dir"] == {"string_value": "."}
        steps = rpc.client.get_model_config("score_ids").config.ensemble_scheduling.step
        assert [step.model_name for step in steps] == ["scorer", "logits"]


def test_score_ids(kserve, llama):
    pairs = [PAIRS[0], ([5] * CONTEXT, [6, 7]), PAIRS[1]]
    ours = kserve.infer("score_ids", id_tensors(pairs), "logprobs", "argmax", "sum", "over_ctx")
    for row, (prompt, continuation) in enumerate(pairs):
        over_ctx = len(prompt) == CONTEXT
        expected = oracle.score_pair(llama, prompt, continuation, banned=BANNED)
        if over_ctx:
            expected = {"logprobs": [], "argmax": [], "sum": np.nan}
        padding = 3 - len(expected["argmax"])
        np.testing.assert_allclose(
            ours["logprobs"][row], expected["logprobs"] + [np.nan] * padding, atol=1e-4
        )
        np.testing.assert_allclose(ours["sum"][row], [expected["sum"]], atol=2e-4)
        assert ours["argmax"][row].tolist() == expected["argmax"] + [-1] * padding
        assert ours["over_ctx"][row].tolist() == [over_ctx]


def test_score_text(kserve, llama):
    tokenizer = tokenizers.sentencepiece()
    wanted = "sum", "tokens", "prompt_overlap", "argmax_text", "continuation_ids"
    ours = kserve.infer("score_text", text_tensors(TEXTS), *wanted)
    first, second = (tokenizer.encode("".join(pair)).ids for pair in TEXTS)
    pairs = [(first[:3], first[3:]), (second[:4], second[4:])]
    assert ours["sum"][:, 0].tolist() == expected_sums(llama, pairs)
    assert ours["continuation_ids"].tolist() == [first[3:], second[4:] + [-1] * 4]
    assert strings(ours["tokens"]) == [" basketball", "", "", "", "🦊", " Paris", "", "", "", ""]
    assert strings(ours["prompt_overlap"]) == [" basket", ""]
    argmax = oracle.score_pair(llama, *pairs[1], banned=BANNED)["argmax"]
    predicted = tokenizer.decode(second[:4] + argmax)
    assert "The capital is" + strings(ours["argmax_text"])[1] == predicted


def test_temperature_and_top_k(over_grpc, llama):
    ours = over_grpc.infer("score_ids", id_tensors(PAIRS[1:], temperature=0.6, top_k=7))
    [scaled] = oracle.forward(llama, PAIRS[1][0])[-1:] / 0.6
    expected = scaled - np.logaddexp.reduce(scaled)
    assert ours["logprobs"][0, 0] == pytest.approx(expected[41], abs=1e-4)
    assert ours["top_ids"][0, 0].tolist() == np.argsort(-expected)[:7].tolist()
    np.testing.assert_allclose(ours["top_logprobs"][0, 0], np.sort(expected)[:-8:-1], atol=1e-4)


def test_stats_show_a_prompt_computed_once(over_grpc):
    pairs = [(list(range(100, 200)), [token, 5, 6]) for token in range(4)]
    ours = over_grpc.infer("score_ids", id_tensors(pairs, cache=False))
    assert (ours["tokens_requested"].sum(), ours["tokens_computed"].sum()) == (408, 108)
    assert ours["forward_passes"].tolist() == [[1]] * 4
    assert ours["seconds"].min() > 0


@pytest.mark.parametrize("model", ["score_ids", "score_text"])
def test_any_outputs_can_be_asked_for_alone(over_grpc, model):
    inputs = id_tensors(PAIRS) if model == "score_ids" else text_tensors(TEXTS)
    every = over_grpc.infer(model, inputs)
    declared = over_grpc.client.get_model_metadata(model).outputs
    assert every.keys() == {output.name for output in declared}
    for names in [*itertools.combinations(every, 1), *itertools.combinations(every, 2)]:
        some = over_grpc.infer(model, inputs, *names, client_timeout=30)
        assert {name: some[name].shape for name in some} == {
            name: every[name].shape for name in names
        }


def test_nodes_can_be_called_alone(over_grpc, llama):
    encoded = over_grpc.infer(
        "tokenizer", text_tensors(TEXTS[1:]), "prompt_ids", "continuation_ids"
    )
    pair = encoded["prompt_ids"][0].tolist(), encoded["continuation_ids"][0].tolist()
    assert pair[0] + pair[1] == tokenizers.sentencepiece().encode("The capital is Paris").ids
    names = "row_max", "row_exp_sum", "target_logits", "top_ids", "top_logits"
    summary = over_grpc.infer("logits", encoded, *names)
    raw = {"logits": oracle.forward(llama, pair[0])[None].astype(np.float32)}
    for rows in (summary, raw):
        assert over_grpc.infer("scorer", encoded | rows)["sum"][0].tolist() == expected_sums(
            llama, [pair]
        )
    assert strings(over_grpc.infer("detokenizer", encoded)["tokens"]) == [" Paris"]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(host, llama, algorithm):
    inputs = id_tensors(PAIRS * 40)
    both_ways = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
    for protocol, options in (("http", both_ways), ("grpc", {"compression_algorithm": algorithm})):
        with connect(host, protocol) as kserve:
            ours = kserve.infer("score_ids", inputs, **options)
        assert ours["sum"][-2:, 0].tolist() == expected_sums(llama)


@pytest.mark.parametrize("shape_data", [lambda ids: ids, lambda ids: [ids]], ids=["flat", "nested"])
def test_plain_json(host, llama, shape_data):
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [1, 3], "data": shape_data(ids)}
        for name, ids in zip(("prompt_ids", "continuation_ids"), PAIRS[0], strict=True)
    ]
    body = {"id": "abc", "inputs": inputs, "outputs": [{"name": "sum"}]}
    reply = host.post("/v2/models/score_ids/versions/1/infer", json=body).json()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("abc", "score_ids", "1")
    expected = {
        "name": "sum",
        "datatype": "FP64",
        "shape": [1, 1],
        "data": expected_sums(llama, PAIRS[:1]),
    }
    assert reply["outputs"] == [expected]


def test_typed_contents(host, over_grpc):
    message = service_pb2.ModelInferRequest(model_name="score_text", outputs=[{"name": "sum"}])
    for name, datatype, contents in [
        ("prompt", "BYTES", {"bytes_contents": [b"Hi"]}),
        ("continuation", "BYTES", {"bytes_contents": [b" yes"]}),
        ("temperature", "FP64", {"fp64_contents": [0.5]}),
        ("top_k", "INT64", {"int64_contents": [2]}),
        ("add_bos", "INT8", {"int_contents": [0]}),
        ("cache", "BOOL", {"bool_contents": [False]}),
    ]:
        message.inputs.add(name=name, datatype=datatype, shape=[1, 1], contents=contents)
    with grpc.insecure_channel(host.grpc) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message)
    options = {"temperature": np.array([[0.5]]), "add_bos": np.zeros((1, 1), np.int8)}
    raw = over_grpc.infer("score_text", text_tensors([("Hi", " yes")]) | options, "sum")
    assert reply.raw_output_contents == [raw["sum"].tobytes()]


def test_a_stream_goes_on_after_a_bad_request(over_grpc, llama):
    answers = queue.Queue()
    over_grpc.client.start_stream(lambda result, error: answers.put(error or result))
    for number, pair in enumerate([PAIRS[0], ([999], [1]), PAIRS[1]]):
        inputs = over_grpc.inputs(id_tensors([pair]))
        over_grpc.client.async_stream_infer("score_ids", inputs, request_id=str(number))
    received = [answers.get(timeout=30) for _ in range(3)]
    over_grpc.client.stop_stream()
    [error] = [answer for answer in received if isinstance(answer, Exception)]
    assert "prompt_ids[0] is 999" in str(error)
    sums = {r.get_response().id: r.as_numpy("sum").item() for r in received if r is not error}
    assert [sums["0"], sums["2"]] == expected_sums(llama)


GOOD = id_tensors(PAIRS)
BAD = {
    r"request 1: continuation_ids\[0\] is 400": id_tensors([PAIRS[0], ([1], [400])]),
    "request 0: prompt_ids is empty": GOOD | {"prompt_lengths": np.array([[0], [1]])},
    "request 1: prompt_lengths is 4": GOOD | {"prompt_lengths": np.array([[1], [4]])},
    "request 0: temperature": id_tensors(PAIRS, temperature=0.0),
    "request 0: top_k": id_tensors(PAIRS, top_k=-1),
    "INT32": GOOD | {"prompt_ids": GOOD["prompt_ids"].astype(np.int32)},
    "batch size": GOOD | {"prompt_ids": GOOD["prompt_ids"][:1]},
    "prompt_lengths": GOOD | {"prompt_lengths": np.ones((2, 2), np.int64)},
    "surprise": GOOD | {"surprise": GOOD["prompt_ids"]},
    "continuation_ids": {"prompt_ids": GOOD["prompt_ids"]},
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_is_refused_with_its_cause(kserve, cause):
    with pytest.raises(InferenceServerException, match=cause) as refusal:
        kserve.infer("score_ids", BAD[cause], "sum")
    assert refusal.value.status() == kserve.invalid


def test_concurrent_callers_get_their_own_bits_and_their_own_errors(host):
    pairs = random_pairs(np.random.default_rng(3), 48)
    with connect(host) as kserve:
        alone = [kserve.infer("score_ids", id_tensors([p], cache=False), "logprobs") for p in pairs]

        def call(row):
            prompt, continuation = pairs[row]
            try:
                inputs = id_tensors([(prompt, continuation if row % 3 else [400 + row])])
                return kserve.infer("score_ids", inputs, "logprobs")["logprobs"].tobytes()
            except InferenceServerException as error:
                return error.message()

        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(call, range(len(pairs))))
    for row, answer in enumerate(together):
        if row % 3:
            assert answer == alone[row]["logprobs"].tobytes()
        else:
            assert f"is {400 + row}," in answer


@pytest.mark.triton
def test_both_hosts_give_the_same_bits(server, triton):
    """So Triton too runs the kernels, whose bits are not those of the standard bodies."""
    assert f"Using logitree's {library().sets[0]} kernels" in server.output
    requests = [
        {"prompt_ids": prompt, "continuation_ids": continuation, "top_k": 3}
        for prompt, continuation in random_pairs(np.random.default_rng(5), 60, longest=CONTEXT + 9)
    ]
    requests += [{"prompt": p, "continuation": c, "temperature": 0.7, "top_k": 2} for p, c in TEXTS]
    with Client(server.url("grpc")) as ours, Client(triton.url("grpc")) as theirs:
        assert ours.score_batch(requests).results == theirs.score_batch(requests).results


@pytest.mark.triton
def test_both_hosts_reduce_a_row_of_a_real_width_to_the_same_bits(server, triton):
    """Their numpys differ, and would each cut so long a sum in its own way."""
    logits = np.random.default_rng(0).normal(0, 3, (1, 20, 50257)).astype(np.float32)
    inputs = {"prompt_ids": np.array([[1]]), "continuation_ids": np.arange(20)[None]}
    with connect(server) as ours, connect(triton) as theirs:
        scores = [
            x.infer("scorer", inputs | {"logits": logits})["logprobs"] for x in (ours, theirs)
        ]
    assert scores[0].tobytes() == scores[1].tobytes()


@pytest.mark.triton
def test_triton_refuses_to_start_on_a_numpy_that_it_would_corrupt(repository):
    assert int(np.__version__[0]) >= 2
    starting = servers.triton(repository, python_venv=servers.ROOT / ".venv")
    with pytest.raises(RuntimeError, match="install 'numpy<2'"), starting:
        pass
