import random

import pytest

from logitree_nodes.scoring.windows import windows
from logitree_nodes.text.long_text import ids_in_pieces
from tests.support import tokenizers


@pytest.mark.parametrize("seed", range(40))
def test_each_id_is_scored_once_after_all_that_fits(seed):
    draw = random.Random(seed)
    ids, size = list(range(1, draw.randint(1, 40))), draw.randint(1, 9)
    stride, restart = draw.randint(1, size), draw.random() < 0.5
    own_start = [0] * (draw.random() < 0.3)
    cut = list(windows(own_start + ids, size, stride, start_id=0, restart=restart))
    assert [token for _, scored in cut for token in scored] == ids
    assert [len(scored) for _, scored in cut[1:-1]] == [stride] * (len(cut) - 2)
    for prompt, scored in cut:
        expected = list(range(scored[-1]))[-size:]
        assert prompt + scored[:-1] == ([0, *expected[1:]] if restart else expected)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "wordpiece"])
@pytest.mark.parametrize("seed", range(10))
def test_a_text_in_pieces_has_the_ids_of_the_whole(kind, seed):
    draw, tokenizer = random.Random(seed), getattr(tokenizers, kind)()
    tokenizer.post_processor = None
    words = [*tokenizers.WORDS, "\n\n", "🦊", " " * 90, "ball" * 40, "<s>", "é"]
    text = "".join(draw.choices(words, k=draw.randint(0, 400)))
    pieces = list(ids_in_pieces(tokenizer, text, size=50, margin=256))
    assert [token for piece in pieces for token in piece] == tokenizer.encode(text).ids
    assert len(pieces) > len(text) // 400
