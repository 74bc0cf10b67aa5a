"""Against the library, on each whole text."""

import random
from itertools import product
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from logitree_nodes import InputError
from logitree_nodes.relevance.prompts import Prompts
from logitree_nodes.relevance.template import RerankTemplate
from logitree_nodes.runtime.turns import finish
from logitree_nodes.text import word_cache
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.parts import Part
from logitree_nodes.text.word_cache import WordCache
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
    "▁",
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


def sentencepiece(form, joined=()):
    """As Llama 2's, Mistral's or Gemma's. Only the `joined` tokens reach across a word's end."""
    letters = sorted(set("".join(BITS)) - {" "} | {"▁"})
    pairs = [x for x in product(letters, repeat=2) if x[1] != "▁" or x[0] in ("▁", *joined)]
    random.Random(0).shuffle(pairs)
    vocab = {name: at for at, name in enumerate([*letters, *map("".join, pairs)])}
    own, replace = Tokenizer(models.BPE(vocab, pairs)), normalizers.Replace(" ", "▁")
    if form == "Llama 2":
        own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), replace])
    elif form == "Gemma":
        own.normalizer = replace
        own.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        own.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=form, split=False)
    own.add_tokens([AddedToken("<x>", normalized=False), AddedToken("s/", rstrip=True)])
    return own


def of_kind(kind):
    steps = {"GPT-2": [], "digits": [pre_tokenizers.Digits(True)]}
    if kind in SENTENCEPIECE:
        return sentencepiece(kind, joined="." * (kind == "Gemma"))
    if kind == "rstrip":
        return tokenizer(added=AddedToken("<x>", rstrip=True))
    own = tokenizer(*steps[kind]) if kind in steps else tokenizer(split(SURE[kind]))
    own.normalizer = normalizers.NFC() if kind == "Qwen" else None
    return own


def text(draw, most=30):
    return "".join(draw.choices(BITS, k=draw.randint(0, most)))


def differs(own):
    cache, draw = WordCache(own), random.Random(0)
    texts = [text(draw) for _ in range(600)]
    return [x for x in texts if finish(cache.ids(x)).tolist() != own.encode(x).ids]


SENTENCEPIECE = ["Llama 2", "Gemma", "first", "always"]
KINDS = ["GPT-2", "digits", "rstrip", *SURE, *SENTENCEPIECE]


@pytest.mark.parametrize("kind", KINDS)
def test_where_it_is_sure_it_is_right(kind, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 200)
    monkeypatch.setattr(word_cache, "_LONGEST_WORD", 5)
    monkeypatch.setattr(word_cache, "_STEP", 8)
    assert WordCache(own := of_kind(kind)).is_sure and not differs(own)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_is_cut_where_the_whole_text_would_be(kind):
    """test_boundary.py holds the whole text's cut against the library's offsets."""
    ours, whole = (PairEncoder(of_kind(kind), bos_id=None, eos_id=0) for _ in range(2))
    whole.words.is_sure, draw = False, random.Random(1)

    def outcome(encoder, prompt, choices):
        try:
            found = finish(encoder.encode([Part(prompt)], choices, joint=True, add_bos=None))
        except InputError as error:
            return str(error)
        ids = [x.tolist() for x in (found.prompt, found.ends, *found.continuations)]
        return ids, found.overlap

    for _ in range(600):
        start = draw.choice(["", " "])
        asked = text(draw, 12), [start + text(draw, 5) for _ in range(draw.randint(1, 3))]
        assert outcome(ours, *asked) == outcome(whole, *asked), asked


@pytest.mark.parametrize(
    "own",
    [
        *(lambda x=x: tokenizer(split(x)) for x in UNSURE),
        lambda: tokenizer(prefix=True),
        lambda: tokenizer(added=AddedToken(" a", single_word=True)),
        lambda: tokenizer(added="a b"),
        lambda: sentencepiece("first", joined="a"),
        tokenizers.wordpiece,
    ],
)
def test_any_other_tokenizer_gets_the_whole_text(own):
    (own := own()).post_processor = None
    assert not WordCache(own).is_sure and not differs(own)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("labels", [None, (" a", " B"), ("s", "1.")])
def test_a_rerankers_prompt_is_as_if_encoded_whole(kind, labels):
    encoders = [PairEncoder(of_kind(kind), bos_id=None, eos_id=0) for _ in range(2)]
    encoders[1].words.is_sure, draw = False, random.Random(2)
    ours, whole = (Prompts(x, 10_000) for x in encoders)

    def outcome(prompts, *given):
        try:
            prompt = finish(prompts.fitted(*given, None))
        except InputError as error:
            return str(error)
        return prompt.ids.tolist(), [x.tolist() for x in prompt.continuations]

    for _ in range(40):
        template = RerankTemplate(
            f"{text(draw, 4)}{{{{ document }}}}{text(draw, 6)}{{{{ query }}}}"
        )
        judge = SimpleNamespace(template=template, labels=labels, instruction="")
        query = "a" + text(draw, 6)
        for document in (text(draw) for _ in range(4)):
            assert outcome(ours, judge, query, document) == outcome(whole, judge, query, document)


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_that_start_alike_keep_their_own_ids(kind, monkeypatch):
    monkeypatch.setattr(word_cache, "_LEAST_START", 4)
    own, draw, reused = of_kind(kind), random.Random(0), 0
    among = word_cache.Neighbours(WordCache(own))
    for start in (text(draw, 40) for _ in range(100)):
        for whole in (start[: draw.randint(20, 50)] + text(draw, 8) for _ in range(5)):
            assert finish(among.ids(whole)).tolist() == own.encode(whole).ids
            reused += bool(among._start) and whole.startswith(among._start)
    assert reused > 100
