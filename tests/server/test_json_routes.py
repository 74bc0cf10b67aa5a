import gzip
import json

import numpy as np
import pytest

from tests.support import checkpoints, oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT

GOOD = {"prompt_ids": [1, 30], "continuation_ids": [40, 50]}
TEXT = {"prompt": "Hi", "continuation": " yes"}


def refusal(front, body, path="/score", status=400, **options):
    content = body if isinstance(body, bytes) else json.dumps({"requests": body})
    response = front.post(path, content=content, **options)
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_a_result(front, llama):
    expected = oracle.score_pair(llama, [1, 30], [40, 50], banned=(0, 1, 2))
    reply = front.score({"key": "k", "prompt_ids": [1.0, 3e1], "continuation_ids": [40, 50]})
    assert reply.keys() == {"results", "stats"}
    assert reply["results"] == [
        {
            "i": 0,
            "key": "k",
            "prompt_tokens": 2,
            "continuation_ids": [40, 50],
            "over_ctx": False,
            "logprobs": pytest.approx(expected["logprobs"], abs=1e-4),
            "argmax": expected["argmax"],
            "sum": pytest.approx(expected["sum"], abs=1e-4),
        }
    ]


def test_no_requests_give_no_results(front):
    stats = {"tokens_requested": 0, "tokens_computed": 0, "forward_passes": 0, "seconds": 0}
    pair = {"prompt_ids": [1], "continuation_ids": [2]}
    stats["model_fingerprint"] = front.score(pair)["stats"]["model_fingerprint"]
    assert front.score() == {"results": [], "stats": stats}


@pytest.mark.parametrize("key", ["null", "0.10", "1" * 40, "1e999", '{"a": ["<b>", false]}'])
def test_a_key_is_echoed_to_the_letter(front, key):
    request = json.dumps(GOOD)
    response = front.post(
        "/score", content=f'{{"requests": [{request[:-1]}, "key": {key}}}, {request}]}}'
    )
    assert f'"key":{key},' in response.text
    assert "key" not in response.json()["results"][1]


def test_over_ctx_is_marked_and_the_others_are_scored(front):
    too_long, scored = front.score(GOOD | {"prompt_ids": [1] * CONTEXT}, GOOD)["results"]
    assert too_long == {
        "i": 0,
        "prompt_tokens": CONTEXT,
        "continuation_ids": [40, 50],
        "over_ctx": True,
    }
    assert len(scored["logprobs"]) == 2
    [text] = front.score(TEXT | {"prompt": " is" * CONTEXT}, path="/score/text")["results"]
    assert (text["over_ctx"], text["tokens"], "argmax_text" in text) == (True, [" yes"], False)


def test_one_huge_request_among_many_small_ones_is_not_padded_into_them(front):
    results = front.score(*[GOOD] * 400, GOOD | {"continuation_ids": [1] * 500_000, "top_k": 1024})[
        "results"
    ]
    assert [result["over_ctx"] for result in results] == [False] * 400 + [True]


def test_text_with_options(front, llama):
    tokenizer = tokenizers.sentencepiece()
    options = {"temperature": 0.6, "top_k": 400, "add_bos": False, "boundary": "separate"}
    request = {"prompt": "Hi", "continuation": "yes"} | options
    result, plain = front.score(request, TEXT | {"top_k": None}, path="/score/text")["results"]
    [scaled] = oracle.forward(llama, [tokenizer.token_to_id("▁Hi")]) / 0.6
    expected = scaled - np.logaddexp.reduce(scaled)
    assert result["sum"] == pytest.approx(expected[tokenizer.token_to_id("▁yes")], abs=1e-4)
    [top] = result["top_logprobs"]
    assert {entry["id"]: entry["logprob"] for entry in top} == pytest.approx(
        dict(enumerate(expected)), abs=1e-4
    )
    texts = {entry["id"]: entry["token"] for entry in top}
    assert [texts[tokenizer.token_to_id(name)] for name in ("▁yes", "yes")] == [" yes", "yes"]
    assert texts[399] == ""  # Past the tokenizer's vocabulary.
    assert "top_logprobs" not in plain


def test_fields_that_were_not_used_are_reported(front):
    body = {"requests": [TEXT | {"temprature": 2}], "top_k": 5}
    assert front.post("/score/text", json=body).json()["ignored_fields"] == ["temprature", "top_k"]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ([1], "not an object"),
        (
            {"prompt": "Hi", "continuation_ids": "x"},
            "prompt_ids is missing: to score text, use /score/text",
        ),
        ({"prompt_ids": "x"}, "continuation_ids is missing"),
        (
            {"prompt_ids": [], "continuation_ids": None},
            "continuation_ids must be a list of integers",
        ),
        (GOOD | {"prompt_ids": [1, 2.5]}, "prompt_ids[1] is 2.5"),
        (GOOD | {"prompt_ids": [True]}, "prompt_ids[0] is true"),
        (GOOD | {"prompt_ids": ["1"]}, "prompt_ids[0] is '1'"),
        (GOOD | {"prompt_ids": [[1]]}, "prompt_ids[0] is [1]"),
        (GOOD | {"prompt_ids": [2**64 + 1]}, "at most 64 bits"),
        (GOOD | {"prompt_ids": [1e30]}, "at most 64 bits"),
        (GOOD | {"prompt_ids": [2**32 + 1]}, "is 4294967297, outside [0, 400)"),
        ({"prompt_ids": [999], "continuation_ids": []}, "continuation_ids is empty"),
        ({"prompt_ids": [-1], "continuation_ids": [400]}, "prompt_ids[0] is -1"),
        ({"prompt_ids": [1] * 999, "continuation_ids": [400]}, "continuation_ids[0] is 400"),
        (GOOD | {"temperature": "hot"}, "temperature must be a number"),
        (GOOD | {"temperature": 0}, "temperature must be finite and above 0"),
        (GOOD | {"top_k": 1.5}, "top_k must be an integer"),
        (GOOD | {"top_k": 10**9}, "top_k must be from 0 to 1024"),
        (GOOD | {"cache": 0}, "cache must be true or false"),
        (GOOD | {"prompt_ids": [], "top_k": "x"}, "prompt_ids is empty"),
        (GOOD | {"prompt_ids": [1.5], "cache": 1}, "prompt_ids[0] is 1.5"),
    ],
)
def test_the_first_bad_request_refuses_the_body(front, request_, cause):
    for later in ([], ["not an object"], [GOOD | {"prompt_ids": [999]}]):
        error = refusal(front, [GOOD, request_, *later])
        assert error.startswith("request 1: ")
        assert cause in error


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (GOOD, "prompt is missing: to score ids, use /score"),
        (TEXT | {"prompt": 7}, "prompt must be a string"),
        (TEXT | {"prompt": None, "top_k": "x"}, "prompt must be a string"),
        (TEXT | {"continuation": ""}, "continuation is empty"),
        (TEXT | {"boundary": "Joint"}, "boundary must be"),
        (TEXT | {"messages": []}, "send either prompt or messages"),
        (TEXT | {"temperature": -1}, "temperature must be"),  # Found by a later node than row 2's.
    ],
)
def test_the_first_bad_text_request(front, request_, cause):
    error = refusal(front, [TEXT, request_, TEXT | {"continuation": ""}], "/score/text")
    assert error.startswith(f"request 1: {cause}")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "cannot read the body"),
        (b"[]", "cannot read the body"),
        (rb'{"requests": ["\ud83e\udd8a \\ud83e", "\ud83d"]}', r"\ud83d at byte 39 is half"),
        (b'{"requests": [{"key": NaN}]}', "NaN at byte 22 is not JSON"),
        (b'{"requests": {}}', '{"requests": [...]}'),
        (b'{"prompt_ids": [1]}', '{"requests": [...]}'),
        (b'{"requests": [{"key": "\xff"}]}', "not valid UTF-8"),
        (
            b'{"requests": [{"prompt_ids": [1e999], "continuation_ids": [1]}]}',
            "request 0: prompt_ids",
        ),
    ],
    ids=range(8),
)
def test_a_bad_body(front, body, cause):
    assert cause in refusal(front, body)


def test_compressed_bodies(front):
    gzipped = {"headers": {"Content-Encoding": "gzip"}}
    body = gzip.compress(json.dumps({"requests": [GOOD] * 30}).encode())
    response = front.post("/score", content=body, **gzipped)
    assert (response.headers["content-encoding"], len(response.json()["results"])) == ("gzip", 30)
    assert "one whole gzip stream" in refusal(front, body[:-9], **gzipped)
    assert "not valid gzip" in refusal(front, b"{}{}", **gzipped)
    assert "256 MiB" in refusal(front, gzip.compress(bytes(257 << 20), 1), status=413, **gzipped)


def test_errors_outside_the_routes_are_json_too(front):
    assert refusal(front, [], "/score/", 404).startswith("Not Found: POST /score/. Try")
    assert "unknown model 'gpt'" in refusal(front, [], "/v2/models/gpt/infer", 404)


def test_non_finite_numbers_are_null(tmp_path):
    def break_some_logits(weights):
        weights["model.embed_tokens.weight"][:, 0] = 1e4  # So that column 0 stays positive.
        weights["model.norm.weight"][0] = 1
        weights["lm_head.weight"][40, 0] = -np.inf
        weights["model.embed_tokens.weight"][31] = np.nan

    with servers.embedded(checkpoints.write_llama(tmp_path, edit=break_some_logits)) as server:
        body = {"requests": [GOOD, GOOD | {"prompt_ids": [31], "top_k": 1}]}
        text = server.post("/score", json=body).text
    minus_inf, nan = json.loads(text, parse_constant=pytest.fail)["results"]
    assert (minus_inf["logprobs"][0], minus_inf["sum"]) == (None, None)
    assert minus_inf["logprobs"][1] < 0
    assert (nan["logprobs"], nan["top_logprobs"][0][0]["logprob"]) == ([None, None], None)


@pytest.mark.parametrize("name", ["chat_template_kwargs", "tools", "verify"])
def test_a_column_with_an_options_name_is_ignored_as_the_description_says(front, name):
    row = {"prompt": "Hi", "choices": [" a"], name: [1]}
    assert front.post("/choose", json={"requests": [row]}).json()["ignored_fields"] == [name]
    schemas = front.get("/openapi.json").json()["components"]["schemas"]
    assert not {"type", "anyOf"} & schemas["ChoiceRequest"]["properties"][name].keys()


@pytest.mark.parametrize("text", ["\ud800 and more", "\udc00", "\udc00\ud800"])
def test_a_lone_surrogate_is_refused(server, text):
    reply = server.post("/perplexity", content=json.dumps({"requests": [{"text": text}]}))
    assert reply.status_code == 400 and "half of a character" in reply.text
