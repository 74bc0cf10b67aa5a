"""The tokenizer and detokenizer nodes together, since what one cuts the other must spell."""

import json
import random

import numpy as np
import pytest
import tokenizers as library

from logitree_nodes import InputError, Request, Setup
from logitree_nodes.detokenizer import Detokenizer
from logitree_nodes.runtime.card import Card
from logitree_nodes.tensors.rows import MAX_TEXT_BYTES
from logitree_nodes.text.tokenizer_file import lowest_ids
from logitree_nodes.tokenizer import Tokenizer
from tests.support import tokenizers


class Text:
    def __init__(self, folder, tokenizer, bos=None, eos=None):
        self.reference = tokenizer
        tokenizer.save(str(folder / "tokenizer.json"))
        bos_id, eos_id = (name and tokenizer.token_to_id(name) for name in (bos, eos))
        Card(vocabulary=51200, context=99, bos_id=bos_id, eos_id=eos_id).write(folder)
        self.tokenizer, self.detokenizer = Tokenizer(Setup(folder)), Detokenizer(Setup(folder))

    def __call__(self, prompt, continuation, boundary="joint", add_bos=-1, predicted=None):
        texts = {"prompt": prompt, "continuation": continuation, "boundary": boundary}
        inputs = {
            name: np.array([[text.encode(errors="surrogateescape")]], object)
            for name, text in texts.items()
        }
        ids = self.tokenizer.infer(Request(inputs | {"add_bos": np.array([[add_bos]], np.int8)}))
        extra = {} if predicted is None else {"predicted_ids": np.array([predicted])}
        spelt = self.detokenizer.infer(Request(ids | extra))
        name = self.reference.id_to_token
        return {
            "prompt": [name(token) for token in ids["prompt_ids"][0]],
            "continuation": [name(token) for token in ids["continuation_ids"][0]],
            "overlap": ids["prompt_overlap"][0, 0].decode(),
            "tokens": [token.decode() for token in spelt["tokens"][0]],
            "argmax_text": spelt["argmax_text"][0, 0].decode(),
            "top_tokens": [token.decode() for token in spelt["top_tokens"].flat],
        }


@pytest.fixture
def gpt(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("gpt"), tokenizers.byte_level(), eos="<|endoftext|>")


@pytest.fixture
def piece(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("piece"), tokenizers.sentencepiece(), "<s>", "</s>")


@pytest.mark.parametrize(
    ("prompt", "continuation", "overlap", "tokens"),
    [
        ("I like basket", "ball", " basket", [" basketball"]),
        ("It is some", "thing new", " some", [" something", " new"]),
        ("I like", " basket", "", [" basket"]),
        ("I like", " ", "", [" "]),
        ("Hié", "x", "é", ["éx"]),  # The token starts in the middle of the é.
    ],
)
def test_a_token_that_spans_the_join_is_scored(gpt, prompt, continuation, overlap, tokens):
    result = gpt(prompt, continuation)
    assert (result["overlap"], result["tokens"]) == (overlap, tokens)
    assert (
        result["prompt"] + result["continuation"]
        == gpt.reference.encode(prompt + continuation).tokens
    )


def test_separate_encodes_each_alone(gpt):
    result = gpt("I like basket", "ball", "separate")
    assert (result["prompt"][-1], result["continuation"]) == ("Ġbasket", ["ball"])
    assert result["overlap"] == ""


def test_it_does_not_matter_where_the_space_stands(gpt, piece):
    for text in (gpt, piece):
        before, after = text("Answer: ", "B"), text("Answer:", " B")
        assert (before.pop("overlap"), after.pop("overlap")) == (" ", "")
        assert before == after
        assert after["tokens"] == [" B"]


def test_no_dummy_space_comes_before_the_continuation(piece):
    result = piece("The capital is", " Paris")
    assert result["prompt"] == ["<s>", "▁The", "▁capital", "▁is"]
    assert (result["continuation"], result["tokens"]) == (["▁Paris"], [" Paris"])


@pytest.mark.parametrize(
    ("prompt", "continuation", "add_bos", "expected"),
    [
        ("Hi", " yes", -1, ["<s>", "▁Hi", "▁yes"]),
        ("<s>Hi", " yes", -1, ["<s>", "▁Hi", "▁yes"]),
        ("<s>Hi", " yes", 1, ["<s>", "▁Hi", "▁yes"]),
        ("Hi", " yes", 0, ["▁Hi", "▁yes"]),
        ("", "Hi", -1, ["<s>", "▁Hi"]),
        ("", "Hi", 0, ["<s>", "▁Hi"]),
        ("", "<s>Hi", -1, ["<s>", "▁Hi"]),
    ],
)
def test_bos_stands_once(piece, prompt, continuation, add_bos, expected):
    result = piece(prompt, continuation, add_bos=add_bos)
    assert result["prompt"] + result["continuation"] == expected
    assert result["continuation"] == expected[-1:]


def test_a_model_without_bos_starts_from_eos_only_if_it_must(gpt):
    assert gpt("Hi", " yes")["prompt"] == ["Hi"]
    assert gpt("", "Hi")["prompt"] == ["<|endoftext|>"]
    swallowed = gpt(" basket", "ball")
    assert (swallowed["prompt"], swallowed["overlap"]) == (["<|endoftext|>"], " basket")
    with pytest.raises(InputError, match="no BOS token"):
        gpt("Hi", " yes", add_bos=1)


def test_wordpiece_gets_its_start_token_and_no_end_token(tmp_path):
    text = Text(tmp_path, tokenizers.wordpiece())
    result = text("I like basket", "ball is Paris.")
    assert result["prompt"] == ["[CLS]", "i", "like", "basket"]
    assert result["tokens"] == ["ball", " is", " paris", "."]
    assert text("I like", " Paris")["continuation"] == ["paris"]
    with pytest.raises(InputError, match="discards all of its text"):
        text("I like", "  ")


def test_an_accent_that_a_normaliser_merges_into_the_prompt_is_scored(tmp_path):
    tokenizer = tokenizers.byte_level()
    tokenizer.normalizer = library.normalizers.NFC()
    result = Text(tmp_path, tokenizer)("Hi caf" + "e", "\u0301 yes")
    assert (result["overlap"], "".join(result["tokens"])) == ("e", "é yes")


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    tokenizer = tokenizers.byte_level()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=3)
    text = Text(tmp_path, tokenizer)
    assert text("Hi", " yes" * 9)["tokens"] == [" yes"] * 9
    assert text("Hi", " yes")["tokens"] == [" yes"]


def test_tokens_join_to_the_text_wherever_it_is_cut(gpt, piece):
    parts = [*tokenizers.WORDS, " ", "  ", "\n", "🦊", " ќе", "é", "x", "\ufffd", "\0", "日本"]
    choose = random.Random(0)
    for _ in range(400):
        text = "".join(choose.choices(parts, k=choose.randint(1, 6)))
        join = choose.randrange(len(text))
        for tokenize in (gpt, piece):
            result = tokenize(text[:join], text[join:])
            assert text[:join].endswith(result["overlap"])
            assert "".join(result["tokens"]) == result["overlap"] + text[join:], (text, join)


def test_a_character_belongs_to_the_token_that_completes_it(piece):
    assert piece("Hi", "🦊 yes")["tokens"] == ["", "", "", "🦊", " yes"]


def test_predictions_are_spelt_in_context_and_may_be_past_the_vocabulary(gpt, piece):
    ids = [piece.reference.token_to_id(name) for name in ("▁yes", "yes", "<0xF0>")]
    result = piece("Hi", " is", predicted=[[ids[0], *ids, 51000]])
    assert result["argmax_text"] == " yes"
    assert result["top_tokens"] == [" yes", "yes", r"\xf0", ""]
    assert gpt("Hi", " is", predicted=[[51000]])["argmax_text"] == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Hi", ""), "continuation is empty"),
        (("Hi\udcff", "x"), "prompt is not valid UTF-8 at byte 2"),
        (("Hi", "x", "both"), "boundary must be"),
        (("Hi", "x", "joint", 2), "add_bos must be"),
        (("x" * (MAX_TEXT_BYTES + 1), "x"), f"the limit is {MAX_TEXT_BYTES}"),
    ],
    ids=range(5),
)
def test_refusals(gpt, arguments, cause):
    with pytest.raises(InputError, match=f"request 0: .*{cause}"):
        gpt(*arguments)


def test_a_name_that_several_ids_hold_is_banned_at_the_first(tmp_path):
    vocab = [["a", 0], ["<s>", 0], ["<s>", 0], ["<S>", 0]]
    added = [{"content": "<s>", "id": 4}, {"content": "<pad>", "id": 5}]
    (path := tmp_path / "t.json").write_text(
        json.dumps({"model": {"vocab": vocab}, "added_tokens": added})
    )
    assert lowest_ids(path, ["<unk>", "<s>", "<pad>"]) == (1, 5)
