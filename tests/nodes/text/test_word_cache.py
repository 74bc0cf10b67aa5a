"""Against the library, on each whole text."""

import random
from itertools import product

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from logitree_nodes.text import word_cache
from logitree_nodes.text.word_cache import WordCache, has_independent_words
from tests.support import tokenizers

BITS = [
    *"aB1.'s/",
    *" " * 5,
    "\n",
    "\t",
    "\xa0",
    "\x1c",
    "\u180e",
    "\u2000",
    "e\u0301",
    "\u0301",
    "日",
    "<x>",
    "a b",
]
SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
SURE = {
    "Llama 3": SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + REST,
    "Qwen": SHORT + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}" + REST,
    "Phi-4": CASED + SHORT + r"?|\p{N}{1,3}" + REST.replace(r"[\r\n]*", r"[\r\n/]*"),
}
UNSURE = [r"\p{L}+ ?|\s+", r"[^\p{L}]+|\s+", r"\p{L}+", r"\p{L}+(?= )|\s+", r"\S+\s*|\s+"]


def tokenizer(*steps, prefix=False, added=None):
    """Any two bytes merge, so a cut in a wrong place shows."""
    letters = sorted(
        set(pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str("".join(BITS))[0][0])
    )
    random.Random(0).shuffle(merges := list(product(letters, repeat=2)))
    vocab = {name: at for at, name in enumerate([*letters, *map("".join, merges)])}
    own = Tokenizer(models.BPE(vocab, merges))
    is_cut = any(isinstance(step, pre_tokenizers.Split) for step in steps)
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=not is_cut)
    own.pre_tokenizer, own.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    own.add_tokens([added or AddedToken("<x>", lstrip=True), "  "])
    return own


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def differs(own):
    cache, draw = WordCache(own), random.Random(0)
    texts = ("".join(draw.choices(BITS, k=draw.randint(0, 30))) for _ in range(300))
    return any(np.concatenate([*cache.ids(x)]).tolist() != own.encode(x).ids for x in texts)


@pytest.mark.parametrize("kind", ["GPT-2", "digits", *SURE])
def test_where_it_is_sure_it_is_right(kind, monkeypatch):
    steps = {"GPT-2": [], "digits": [pre_tokenizers.Digits(True)]}
    own = tokenizer(*steps[kind]) if kind in steps else tokenizer(split(SURE[kind]))
    own.normalizer = normalizers.NFC() if kind == "Qwen" else None
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 200)
    monkeypatch.setattr(word_cache, "_LONGEST_WORD", 5)
    monkeypatch.setattr(word_cache, "PIECE", 12)
    assert has_independent_words(own) and not differs(own)


@pytest.mark.parametrize(
    "own",
    [
        *(lambda x=x: tokenizer(split(x)) for x in UNSURE),
        lambda: tokenizer(prefix=True),
        lambda: tokenizer(added=AddedToken("<x>", rstrip=True)),
        lambda: tokenizer(added=AddedToken(" a", single_word=True)),
        lambda: tokenizer(added="a b"),
        tokenizers.sentencepiece,
    ],
)
def test_any_other_tokenizer_gets_the_whole_text(own):
    (own := own()).post_processor = None
    assert not has_independent_words(own) and not differs(own)
