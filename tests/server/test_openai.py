"""The `openai` package, unchanged."""

import random

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from logitree import ApiChooser, Client
from tests.support import checkpoints, oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT

IDS = [1, 300, 301, 302, 303]
NO_END = {"2": -100}


def completer(server):
    api = openai.OpenAI(base_url=f"{server.url()}/v1", api_key="none", max_retries=0)
    return lambda prompt, **options: api.completions.create(model="any", prompt=prompt, **options)


@pytest.fixture
def complete(front):
    return completer(front)


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer.from_file(str(llama / "tokenizer.json"))


def test_models(front, llama):
    api = openai.OpenAI(base_url=f"{front.url()}/v1", api_key="none")
    assert [model.id for model in api.models.list()] == [llama.name]
    assert api.models.retrieve("org/name").max_model_len == CONTEXT


@pytest.mark.parametrize("stop", [None, "never"], ids=["in the same pass", "generated"])
def test_echo_on_five_ids_gives_six_entries_and_the_first_is_null(complete, llama, stop):
    reply = complete(IDS, echo=True, max_tokens=1, logprobs=2, temperature=0, stop=stop)
    logprobs, after = reply.choices[0].logprobs, oracle.greedy(llama, IDS, 1, never=(0, 1))
    expected = oracle.score_pair(llama, IDS[:1], IDS[1:] + after)["logprobs"]
    assert (len(logprobs.tokens), logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (
        6,
        None,
        None,
    )
    np.testing.assert_allclose(logprobs.token_logprobs[1:], expected, atol=1e-4)
    assert max(logprobs.top_logprobs[-1].values()) == logprobs.token_logprobs[-1]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 1)


def test_the_token_from_the_echos_pass_is_the_one_that_is_generated(complete):
    prompts = [[1, token] for token in range(0, 400, 7)]
    options = {"echo": True, "max_tokens": 1, "logprobs": 3, "temperature": 0}
    quick, generated = (complete(prompts, stop=stop, **options).choices for stop in (None, "never"))
    assert quick == generated


def test_an_echo_is_the_same_alone_and_after_prompts_that_start_alike(complete, tokenizer):
    draw, whole = random.Random(0), tokenizer.encode("a 🦊 ќе is").ids
    prompts = [
        whole[: draw.randint(1, len(whole))] + draw.choices(whole, k=draw.randint(0, 2))
        for _ in range(40)
    ]
    options = {"echo": True, "max_tokens": 1, "logprobs": 2, "temperature": 0}
    for prompt, choice in zip(prompts, complete(prompts, **options).choices, strict=True):
        alone = complete(prompt, **options).choices[0]
        assert (choice.text, choice.logprobs) == (alone.text, alone.logprobs)


@pytest.mark.parametrize("top", [0, 3])
def test_prompt_logprobs_have_vllms_shape(complete, llama, tokenizer, top):
    text = "The capital is Paris"
    ids = tokenizer.encode(text).ids
    prompts = [ids, [*ids[:-1], oracle.greedy(llama, ids[:-1], 1)[0], 9], ids[:1]]
    options = {"max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": True}
    reply = complete([text, *prompts[1:]], extra_body={"prompt_logprobs": top}, **options)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        first, *found = choice.prompt_logprobs
        assert first is None
        rows = oracle.forward(llama, prompt)[:-1]
        for token, row, entries in zip(prompt[1:], rows, found, strict=True):
            order = np.argsort(-row).tolist()
            assert list(map(int, entries)) == list(dict.fromkeys([token, *order[:top]]))
            for other, entry in entries.items():
                logprob = pytest.approx(oracle.score([row], [int(other)])["sum"], abs=1e-4)
                assert (entry["logprob"], entry["rank"]) == (logprob, order.index(int(other)) + 1)
    own = zip(ids[2:], reply.choices[0].prompt_logprobs[2:], strict=True)
    assert [x[str(token)]["decoded_token"] for token, x in own] == [" capital", " is", " Paris"]
    plain = complete([text, *prompts[1:]], **options)
    assert [x.logprobs for x in reply.choices] == [x.logprobs for x in plain.choices]


def test_processed_prompt_logprobs_follow_the_temperature(complete, repository, llama):
    def scores(complete, **more):
        asked = {"max_tokens": 1, "temperature": 0.5, "extra_body": {"prompt_logprobs": 0} | more}
        found = complete(IDS, **asked).choices[0].prompt_logprobs[1:]
        return [x[str(token)]["logprob"] for x, token in zip(found, IDS[1:], strict=True)]

    rows = oracle.forward(llama, IDS[:-1])
    raw, cooled = (
        pytest.approx(oracle.score(rows / t, IDS[1:])["logprobs"], abs=1e-4) for t in (1, 0.5)
    )
    assert (scores(complete), scores(complete, logprobs_mode="processed_logprobs")) == (raw, cooled)
    flags = "--model-repository", repository, "--logprobs-mode=processed_logprobs"
    with servers.embedded(*flags) as server:
        own = completer(server)
        assert (scores(own), scores(own, logprobs_mode="raw_logprobs")) == (cooled, raw)
        with pytest.raises(openai.BadRequestError, match="prompt_logprobs in place of logprobs"):
            own(IDS, max_tokens=1, temperature=0.5, logprobs=1)


def test_prompt_logprobs_need_no_echo_and_no_stream(complete):
    asked = {"extra_body": {"prompt_logprobs": 1}}
    choices = complete(IDS, max_tokens=0, n=2, **asked).choices
    assert [(x.text, x.logprobs, len(x.prompt_logprobs)) for x in choices] == [("", None, 5)] * 2
    with pytest.raises(openai.BadRequestError, match="a stream has no prompt_logprobs"):
        complete(IDS, stream=True, **asked)


def test_no_two_seeds_share_a_choice(complete):
    replies = [complete("Hi", n=4, seed=seed, logit_bias=NO_END) for seed in range(4)]
    assert len({choice.text for reply in replies for choice in reply.choices}) == 16


def test_a_seed_of_minus_one_is_random(complete, front):
    replies = [complete("Hi", n=2, seed=-1, logit_bias=NO_END) for _ in range(2)]
    assert len({choice.text for reply in replies for choice in reply.choices}) == 4
    with Client(front.url()) as client:
        assert len({client.generate("Hi", seed=-1, logit_bias={2: -100}).text for _ in "ab"}) == 2


def test_echoed_tokens_join_to_the_text(complete):
    text = "I like 🦊 basketball"
    for prompt, choice in zip(
        [text, ""], complete([text, ""], echo=True, max_tokens=0, logprobs=0).choices, strict=True
    ):
        tokens = choice.logprobs.tokens
        assert (choice.text, "".join(tokens), choice.finish_reason) == (prompt, prompt, "length")
        assert choice.logprobs.text_offset == [
            len("".join(tokens[:at])) for at in range(len(tokens))
        ]


def test_echoes_share_prefixes_with_scores(complete, front):
    complete([*IDS, 9], echo=True, max_tokens=0, logprobs=1, extra_body={"cache_salt": "echo"})
    request = {"prompt_ids": IDS, "continuation_ids": [7], "cache_salt": "echo"}
    assert front.score(request)["stats"]["tokens_computed"] == 0


def test_no_alternative_is_lost_to_another_with_the_same_text(complete):
    """The byte <0x61> and the letter are both "a", and ids past the tokenizer have no text."""
    for options in {"echo": True, "max_tokens": 0}, {"max_tokens": 2, "logit_bias": NO_END}:
        top = complete("Hi 🦊", logprobs=400, **options).choices[0].logprobs.top_logprobs
        assert {len(entries) for entries in top} == {400}
        assert np.exp(list(top[-1].values())).sum() == pytest.approx(1)


def test_many_prompts_and_choices_whole_or_streamed(complete, llama, tokenizer):
    options = {
        "max_tokens": 8,
        "n": 2,
        "seed": 5,
        "logprobs": 1,
        "echo": True,
        "logit_bias": NO_END,
    }
    whole = complete(["Hi", IDS], **options)
    chunks = list(
        complete(["Hi", IDS], stream=True, stream_options={"include_usage": True}, **options)
    )
    assert len({choice.text for choice in whole.choices}) == 4 and chunks[-1].usage == whole.usage
    for index, choice in enumerate(whole.choices):
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [x for p in pieces for x in p.logprobs.text_offset] == choice.logprobs.text_offset
        assert [piece.finish_reason for piece in pieces[-2:]] == [None, "length"]


def test_bias_and_stop(complete, tokenizer):
    yes = {str(tokenizer.token_to_id("▁yes")): 100}
    assert complete("Hi", logit_bias=yes).choices[0].text == " yes" * 16
    [stopped] = complete("Hi", logit_bias=yes, stop=["s y"]).choices
    assert (stopped.text, stopped.finish_reason, stopped.logprobs) == (" ye", "stop", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([[1], [400]], {}, r"prompt 1: ids\[0\] is 400"),
        ([5] * (CONTEXT + 1), {"echo": True}, "321 tokens, and the model takes 320"),
        (["a", 1], {}, "a list of ids"),
        ("a", {"presence_penalty": 0.5}, "presence_penalty"),
        ("a", {"extra_body": {"min_p": 0.1}}, "unknown field `min_p`"),
        ("a", {"logit_bias": {"400": 1}}, "logit_bias has the id 400"),
    ],
)
def test_errors_have_openais_shape(complete, prompt, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        complete(prompt, stream=stream, **options)
    assert caught.value.type == "invalid_request_error"


def test_a_null_is_a_default_as_the_description_says(front, tokenizer):
    reply = front.post("/tokenize", json={"prompt": "Hi", "add_special_tokens": None}).json()
    assert reply["tokens"] == tokenizer.encode("Hi", add_special_tokens=True).ids
    schemas = front.get("/openapi.json").json()["components"]["schemas"]
    for kind in "TokenizeRequest", "CompletionRequest", "ChatRequest":
        for name, field in schemas[kind]["properties"].items():
            is_free = field.keys() <= {"default"}
            assert name in schemas[kind]["required"] or is_free or "null" in str(field), name


def test_the_tokenizer_routes(front, tokenizer):
    text = "I like 🦊 " * 999
    for special in True, False:
        reply = front.post("/tokenize", json={"prompt": text, "add_special_tokens": special}).json()
        assert reply["tokens"] == tokenizer.encode(text, add_special_tokens=special).ids
    assert front.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}
    info = front.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", checkpoints.TEMPLATE)


def test_our_optimistic_chooser(gpt2):
    choices = [" yes", " Paris is new", " Paris basketball"]
    with (
        servers.embedded(gpt2) as server,
        Client(server.url()) as client,
        ApiChooser(f"{server.url()}/v1", "any", tokenizers.byte_level()) as chooser,
    ):
        for prompt in "Hi", "The capital is", "Answer", "I like":
            greedy = client.choose(prompt, choices, method="greedy").choice
            assert chooser.choose(prompt, choices).choice == greedy
