"""tests/reference/test_tokenizers.py holds the same tokenizers' ids against transformers'."""

import random

import pytest

from logitree_nodes import IncrementalDetokenizer
from logitree_nodes.runtime.turns import finish
from logitree_nodes.text import encoding
from logitree_nodes.text.spelling import Speller
from tests.support import tokenizers
from tests.support.random_tokenizers import ADDED, KINDS, Nodes, text, write

SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 16))]


@pytest.fixture(params=KINDS)
def made(request, seed, tmp_path):
    draw = random.Random(f"{request.param} {seed}")
    return draw, Nodes(write(request.param, draw, tmp_path / "source"), tmp_path / "built")


@pytest.mark.parametrize("seed", SEEDS)
def test_offsets_point_at_their_tokens(made):
    draw, nodes = made
    for _ in range(40):
        ids, pieces = nodes.whole(whole := text(draw))
        assert "".join(pieces) == whole
        for end in range(1, len(ids) + 1):
            # The library decodes a character that is cut short as U+FFFD, with those before it.
            if "\ufffd" not in (start := nodes.decode(ids[:end])):
                ours, theirs = ("".join(x.split()) for x in ("".join(pieces[:end]), start))
                assert ours == theirs or (theirs.startswith(ours) and not pieces[end - 1]), whole


@pytest.mark.parametrize("seed", SEEDS)
def test_scored_tokens_join_to_the_text_and_none_lies_in_the_prompt(made):
    draw, nodes = made
    for _ in range(80):
        join = draw.randrange(len(whole := f"a{text(draw)}"))
        if not (found := nodes.pair(prompt := whole[:join], continuation := whole[join:])):
            continue
        before, scored, texts, overlap = found
        encoded = nodes.stock.encode(whole)
        assert (before + scored)[-len(encoded) :] == encoded.ids
        assert prompt.endswith(overlap) and "".join(texts) == overlap + continuation
        if texts[0] and len(texts[0]) <= len(
            overlap
        ):  # Then it holds a part of the next character.
            assert nodes.decode(before + scored[:1]).endswith("\ufffd")
        assert not overlap or len(texts[0]) >= len(overlap) or not overlap.isascii()
        if nodes.stock.id_to_token(scored[0]) in (*ADDED, "<s>", "</s>"):
            assert texts[0][len(overlap) :].strip()  # More than the white space that it swallows.


@pytest.mark.parametrize("seed", SEEDS)
def test_added_tokens_keep_their_accents(made):
    _, nodes = made
    for name in ADDED:
        ids, _ = nodes.whole(f"a{name}")
        stream = IncrementalDetokenizer(nodes.stock)
        streamed = "".join(stream.push([token]) for token in ids) + stream.flush()
        assert streamed == nodes.decode(ids) and streamed.replace(" ", "") == f"a{name}"


@pytest.mark.parametrize("seed", SEEDS)
def test_choices_have_the_ids_of_their_whole_texts(made):
    draw, nodes = made
    for size in 3, 100, 1500:
        prompt = "a" + text(draw, size) + draw.choice(["", " " * 300, "1" * 400, "ab" * 200])
        choices = [text(draw, 3) + "c" for _ in range(6)]
        shared, own = nodes.choices(prompt, choices)
        for choice, ids in zip(choices, own, strict=True):
            expected = nodes.stock.encode(prompt + choice).ids
            assert (shared + ids)[-len(expected) :] == expected
            assert len(shared + ids) - len(expected) <= 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_text_in_pieces_has_the_tokens_of_the_whole(made, monkeypatch):
    draw, nodes = made
    monkeypatch.setattr(encoding, "PIECE", 500)
    runs = [draw.choice([" ", "a", "1", "🦊", "\n"]) * draw.randint(1, 2000) for _ in range(3)]
    whole = "".join(draw.sample([*runs, *(text(draw, 900) for _ in range(3))], k=6))
    wordpiece = tokenizers.wordpiece()
    wordpiece.post_processor, wordpiece.model.unk_token = None, "[UNK]"
    for tokenizer in nodes.stock, wordpiece:
        tokens, ids = finish(encoding.encode(tokenizer, whole)), tokenizer.encode(whole).ids
        assert tokens[:, encoding.ID].tolist() == ids
        with monkeypatch.context() as patch:
            patch.setattr(encoding, "PIECE", len(whole))
            assert (tokens == finish(encoding.encode(tokenizer, whole))).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_token_is_spelt_as_if_its_neighbour_were_asked(made):
    draw, nodes = made
    quick, careful = Speller(nodes.stock), Speller(nodes.stock)
    careful._is_simple = False
    for _ in range(300):
        context, ids = (draw.choices(range(nodes.stock.get_vocab_size()), k=k) for k in (3, 2))
        assert finish(quick.texts(context, ids)) == (texts := finish(careful.texts(context, ids)))
        assert quick.in_ascii(context[-1:], ids) in (None, [x.encode() for x in texts])
