"""Seeded folders with a tiny tokenizer each, and what the text nodes must hold for any of them."""

import json
from itertools import pairwise

import numpy as np
from msgspec.structs import replace
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from logitree_nodes import InputError, Request, Setup
from logitree_nodes.builds.tokens import write_tokenizer
from logitree_nodes.choice.tokenizer import ChoiceTokenizer
from logitree_nodes.detokenizer import Detokenizer
from logitree_nodes.models.checkpoint import Checkpoint
from logitree_nodes.tokenizer import Tokenizer as TokenizerNode
from logitree_nodes.vocabulary import Vocabulary
from tests.support import tokenizers

KINDS = ["byte_level", "sentencepiece", "unigram"]
ADDED = ["<|turn|>", "<|end|>", "größe", "naïve", "<é>", "[日本]"]
BITS = [*"abc12.", " ", " ", "  ", "\n", "\n\n", "é", "ö", "🦊", " ab", "cab", "<s>", "</s>"]

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def text(draw, most=8):
    return "".join(draw.choices(BITS * 2 + ADDED, k=draw.randint(1, most)))


def write(kind, draw, folder):
    """Each added token is in one of the places where transformers looks for one."""
    tokenizer, settings = globals()[f"_{kind}"](draw)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    if draw.random() < 0.5:
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    names, files = draw.sample(ADDED, k=5), {"config.json": {"model_type": "llama"}}
    tokens = [_added(draw, name) for name in names]
    tokenizer.add_tokens([AddedToken(**token) for token in tokens[:2]])
    size, named = tokenizer.get_vocab_size(), {"additional_special_tokens": names[4:]}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if draw.random() < 0.6:
        if draw.random() < 0.3:
            named["extra_special_tokens"] = {"image_token": "cab"}
        own = {at: x.__getstate__() for at, x in tokenizer.get_added_tokens_decoder().items()}
        settings |= named | {"added_tokens_decoder": own | dict(enumerate(tokens[2:4], size))}
    else:
        files["added_tokens.json"] = {names[2]: size}
        files["special_tokens_map.json"] = named | {"pad_token": tokens[3]}
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in (files | {"tokenizer_config.json": settings}).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _added(draw, name):
    flags = {flag: draw.random() < 0.4 for flag in ("lstrip", "rstrip", "special")}
    return {"content": name, "normalized": False, "single_word": False} | flags


def _merges(draw, vocab, letters):
    grown, merges = list(letters), []
    for _ in range(60):
        pair = draw.choice(grown[: draw.choice([len(letters), 99])]), draw.choice(letters)
        if (name := "".join(pair)) not in vocab:
            vocab[name] = len(vocab)
            grown.append(name)
            merges.append(pair)
    return merges


def _byte_level(draw):
    vocab = {name: at for at, name in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, _merges(draw, vocab, "abc12ĠĊÃ©ðŁ")))
    tokenizer.decoder = decoders.ByteLevel()
    if draw.random() < 0.5:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return tokenizer, {
            "tokenizer_class": draw.choice(["GPT2Tokenizer", "CodeGenTokenizer"]),
            "add_prefix_space": draw.random() < 0.5,
        }
    words = Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n|\s+(?!\S)|\s+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"}


def _sentencepiece(draw):
    tokenizer = tokenizers.sentencepiece()
    vocab = {name: at for at, name in enumerate(["<unk>", "<s>", "</s>", *_BYTES, *"▁abc12é"])}
    merges = _merges(draw, vocab, "▁abc12é")
    tokenizer.model = models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    settings = {"tokenizer_class": draw.choice(["LlamaTokenizer", "PreTrainedTokenizerFast"])}
    settings |= {
        "legacy": draw.random() < 0.5,
        "add_prefix_space": draw.choice([None, True, False]),
    }
    return tokenizer, settings


def _unigram(draw):
    vocab = dict.fromkeys(["<unk>", "<s>", "</s>", *_BYTES, *"▁abc12é"])
    _merges(draw, vocab, "▁abc12é")
    scores = [(name, -draw.uniform(1, 9)) for name in vocab]
    tokenizer = Tokenizer(models.Unigram(scores, unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=draw.choice(["always", "first"])
    )
    tokenizer.decoder = tokenizers.sentencepiece().decoder
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"}


class Nodes:
    def __init__(self, source, target, vocabulary=999):
        target.mkdir()
        card = write_tokenizer(Checkpoint(source), target)
        replace(card, vocabulary=vocabulary, context=9999).write(target)
        self.stock = Tokenizer.from_file(str(target / "tokenizer.json"))
        self.stock.post_processor = None
        kinds = TokenizerNode, Detokenizer, ChoiceTokenizer, Vocabulary
        self._pairs, self._spell, self._choices, self._whole = (x(Setup(target)) for x in kinds)

    def whole(self, text, add_start=False):
        """Its ids, and its pieces by their offsets."""
        found = self._whole.infer(_request(text=[text], add_start=add_start))
        length = found["text_lengths"][0, 0]
        ends = pairwise([0, *found["token_ends"][0, :length]])
        return found["text_ids"][0, :length].tolist(), [text[start:end] for start, end in ends]

    def decode(self, ids):
        return self._whole.infer(Request({"text_ids": np.array([ids])}))["text"][0, 0].decode()

    def pair(self, prompt, continuation):
        """The prompt's ids, the scored ids, their texts and the overlap. None if it is refused."""
        try:
            ids = self._pairs.infer(_request(prompt=[prompt], continuation=[continuation]))
        except InputError as error:
            assert "has no tokens" in str(error) and continuation.isspace()
            return None
        texts = [token.decode() for token in self._spell.infer(Request(ids))["tokens"][0]]
        sides = (ids[f"{side}_ids"][0].tolist() for side in ("prompt", "continuation"))
        return *sides, texts, ids["prompt_overlap"][0, 0].decode()

    def choices(self, prompt, choices):
        found = self._choices.infer(_request(prompt=[prompt], choices=choices))
        rows = zip(found["continuation_ids"], found["continuation_lengths"], strict=True)
        return found["prompt_ids"][0].tolist(), [ids[:length].tolist() for ids, [length] in rows]


def _request(add_start=None, **texts):
    inputs = {name: np.array([[x.encode() for x in row]], object) for name, row in texts.items()}
    return Request(inputs | ({"add_start": np.array([[True]])} if add_start else {}))
