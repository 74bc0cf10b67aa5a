"""Tokens that are added, that swallow white space, or that have no share of the text."""

import json

import pytest
from tokenizers import AddedToken

from logitree import Client
from tests.support import checkpoints, oracle, servers, tokenizers

MARKER = "<|assistant|>"


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """As Phi-3's, with one more token that only tokenizer_config.json has."""
    folder, tokenizer = checkpoints.write_llama(tmp_path_factory.mktemp("marked")), _marked()
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {tokenizer.get_vocab_size(): {"content": "<|turn|>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    settings = {"eos_token_id": 2, "num_beams": 4, "repetition_penalty": 1.1, "top_p": 1.0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with servers.embedded(folder) as running:
        running.folder = folder
        yield running


def _marked():
    tokenizer = tokenizers.sentencepiece()
    tokenizer.add_special_tokens([AddedToken(MARKER, rstrip=True)])
    return tokenizer


def complete(server, prompt, **options):
    reply = server.post("/v1/completions", json={"prompt": prompt, "logprobs": 1} | options)
    return reply.json()["choices"][0]


def test_a_token_that_only_the_tokenizers_config_adds(marked):
    tokenizer, reply = _marked(), marked.post("/tokenize", json={"prompt": "Hi<|turn|>"})
    assert reply.json()["tokens"] == [1, tokenizer.token_to_id("▁Hi"), tokenizer.get_vocab_size()]


@pytest.mark.parametrize(
    ("prompt", "continuation"), [("\n", "yes"), ("", "\nyes"), ("\n", " yes"), ("", "yes")]
)
def test_a_marker_that_swallows_white_space_is_not_scored(marked, prompt, continuation):
    *before, yes = _marked().encode(f"{MARKER}\nyes").ids
    expected = pytest.approx(oracle.score_pair(marked.folder, before, [yes])["sum"], abs=1e-4)
    with Client(marked.url()) as client:
        score = client.score(MARKER + prompt, continuation)
        assert (score.continuation_ids, score.sum) == ([yes], expected)
        assert (score.prompt_overlap, score.tokens) == ("", [continuation])
        assert client.choose(MARKER + prompt, [continuation, " B"]).scores[0] == expected


@pytest.mark.parametrize(
    "tokens", [["I", "</s>", "yes", " is"], [f"{MARKER}\n\n", "Hi", " like"], ["<s>", "Hi"]]
)
def test_each_offset_points_at_its_token(marked, tokens):
    choice = complete(marked, text := "".join(tokens), echo=True, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["tokens"]) == (text, tokens)
    assert choice["logprobs"]["text_offset"] == [text.index(token) for token in tokens]


def test_a_token_that_the_text_lacks_has_its_own_name(server):
    yes = tokenizers.sentencepiece().token_to_id("▁yes")
    for token, stop, name in (2, None, "</s>"), (yes, " yes", " yes"), (yes, "es", " yes"):
        logprobs = complete(server, "Hi", logit_bias={token: 100}, stop=stop)["logprobs"]
        assert logprobs["top_logprobs"][0][name] == logprobs["token_logprobs"][0]
        assert "" not in logprobs["top_logprobs"][0]


def test_a_generated_byte_token_has_its_own_text(server):
    bias = {tokenizers.sentencepiece().token_to_id("<0x0A>"): 100}
    logprobs = complete(server, "Hi", logit_bias=bias, max_tokens=3)["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["\n"] * 3, [0, 1, 2])


def test_a_setting_that_generation_does_not_apply_is_named(marked):
    assert "does not apply num_beams=4\n" in marked.output


def test_an_added_token_keeps_its_accents(tmp_path):
    folder, tokenizer = checkpoints.write_gpt2(tmp_path), tokenizers.byte_level()
    tokenizer.add_tokens(
        ["größe", "é"]
    )  # The second takes the id of the byte E9, which 面 has too.
    tokenizer.save(str(folder / "tokenizer.json"))
    token = tokenizer.token_to_id("größe")
    with servers.embedded(folder) as server, Client(server.url()) as client:
        assert complete(server, [token], echo=True, max_tokens=0)["text"] == "größe"
        assert client.generate("Hi", logit_bias={token: 100}, max_tokens=2).text == "größe" * 2
        assert complete(server, tokenizer.encode("面").ids, echo=True, max_tokens=0)["text"] == "面"
        assert "".join(client.score("Hi", " é 面").tokens) == " é 面"
