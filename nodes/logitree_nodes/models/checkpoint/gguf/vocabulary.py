"""A GGUF file's tokenizer, as the model's own tokenizer.json has it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from tokenizers.models import BPE

from logitree_nodes.runtime.node import ModelError

_Keys = Mapping[str, Any]

_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_PATHS = _SIGNS.replace(r"\n]", r"\n/]")
_MARKED = [_LEAD + r"[\p{L}\p{M}]+", r"\p{N}", _SIGNS.replace(r"\p{L}", r"\p{L}\p{M}")]
QWEN3_5_WORDS = "|".join([_ENDINGS, *_MARKED, _SPACES])

# How words are split, by llama.cpp's name for it. These have GPT-2's way,
_PLAIN, _WITH_DIGITS = ("gpt-2", "phi-2", "mpt", "olmo"), ("smollm", "starcoder", "refact")
_LLAMA3 = "llama-bpe", "llama3", "llama-v3", "falcon3"
_WORDS = {  # and these a pattern of their own.
    name: "|".join(pattern)
    for names, pattern in {
        (*_LLAMA3, "dbrx", "smaug-bpe"): (
            _ENDINGS,
            _LEAD + r"\p{L}+",
            r"\p{N}{1,3}",
            _SIGNS,
            _SPACES,
        ),
        ("qwen2", "deepseek-r1-qwen"): (_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS, _SPACES),
        ("qwen35",): (QWEN3_5_WORDS,),
        ("tekken", "pixtral"): (*_CASED, r"\p{N}", _PATHS, _SPACES),
        ("gpt-4o",): (*(f"{x}{_ENDINGS}?" for x in _CASED), r"\p{N}{1,3}", _PATHS, _SPACES),
    }.items()
    for name in names
}
_COMPOSING = "qwen2", "deepseek-r1-qwen", "qwen35", "mpt", "olmo"
_ADDING_BOS = *_LLAMA3, "tekken", "pixtral"  # Unless the file says.
_WHOLE_WORDS = *_ADDING_BOS, "smaug-bpe", "gpt-4o"  # SmolLM3's is named smaug-bpe.
_ENDS = "<|end|>", "<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"  # A file names few.
_PHI3_KEEPS_SPACES = "<unk>", "<s>", "<|endoftext|>"  # Its other added tokens take those after.
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN


def special_ids(keys: _Keys) -> dict[str, Any]:
    ends = [keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    ends += [at for at, name in enumerate(keys.get("tokenizer.ggml.tokens", ())) if name in _ENDS]
    return {"eos_token_id": [token for token in dict.fromkeys(ends) if token is not None]}


def tokenizer_config(keys: _Keys) -> dict[str, Any]:
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    templates = {
        "default": "tokenizer.chat_template",
        "tool_use": "tokenizer.chat_template.tool_use",
    }
    return {f"{role}_token": _named(keys, own) for role, own in roles.items()} | {
        "tokenizer_class": "",
        "chat_template": {name: keys[key] for name, key in templates.items() if key in keys},
    }


def tokenizer(keys: _Keys) -> Tokenizer:
    model, kind = keys.get("tokenizer.ggml.model"), keys.get("tokenizer.ggml.pre")
    if model != "llama" and (model != "gpt2" or kind not in (*_PLAIN, *_WITH_DIGITS, *_WORDS)):
        raise ModelError(
            f"logitree does not know the GGUF tokenizer {model!r} with the pre-tokenizer {kind!r}: "
            "name the model that it was made from"
        )
    names = keys["tokenizer.ggml.tokens"]
    names = [name.replace(" ", "▁") for name in names] if model == "llama" else names
    types = dict(zip(names, keys.get("tokenizer.ggml.token_type", ()), strict=False))
    ids = {name: at for at, name in enumerate(names) if types.get(name) != TokenType.UNUSED}
    try:
        own = _sentencepiece(keys, ids) if model == "llama" else _byte_level(keys, ids, str(kind))
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"the GGUF file's tokenizer is damaged ({error})") from None
    added = (name for name in ids if types.get(name) in (*_SPECIAL, TokenType.USER_DEFINED))
    tokens = []
    for name in added:
        strips = _is_phi3(keys) and name not in _PHI3_KEEPS_SPACES
        special = types[name] in _SPECIAL
        tokens.append(AddedToken(name, rstrip=strips, special=special, normalized=False))
    own.add_tokens(tokens)
    adds_bos = keys.get("tokenizer.ggml.add_bos_token", model == "llama" or kind in _ADDING_BOS)
    if adds_bos and (bos := _named(keys, "bos")) in ids:
        own.post_processor = processors.TemplateProcessing(
            ["BOS", "$A"], special_tokens=[{"id": "BOS", "ids": [ids[bos]], "tokens": [bos]}]
        )
    return own


def _is_phi3(keys: _Keys) -> bool:
    return (keys["general.architecture"], keys["tokenizer.ggml.model"]) == ("phi3", "llama")


def _named(keys: _Keys, role: str) -> Any:
    token = keys.get(f"tokenizer.ggml.{role}_token_id")
    return None if token is None else keys["tokenizer.ggml.tokens"][token]


def _byte_level(keys: _Keys, ids: dict[str, int], kind: str) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in keys.get("tokenizer.ggml.merges", ())]
    own = Tokenizer(BPE(ids, merges, ignore_merges=kind in _WHOLE_WORDS))
    steps: list[Any] = [splitters.Digits(individual_digits=True)] * (kind in _WITH_DIGITS)
    steps += [splitters.Split(Regex(_WORDS[kind]), "isolated")] if kind in _WORDS else []
    last = splitters.ByteLevel(add_prefix_space=False, use_regex=kind not in _WORDS)
    own.pre_tokenizer, own.decoder = splitters.Sequence([*steps, last]), decoders.ByteLevel()
    own.normalizer = normalizers.NFC() if kind in _COMPOSING else None
    return own


def _sentencepiece(keys: _Keys, ids: dict[str, int]) -> Tokenizer:
    scores = np.array(keys["tokenizer.ggml.scores"], float)
    # Gemma's runs of spaces are such pieces, which SentencePiece finds before any other.
    scores[np.equal(keys["tokenizer.ggml.token_type"], TokenType.USER_DEFINED)] = np.inf
    merges = _merges(ids, scores.tolist())
    unknown = _named(keys, "unknown")
    own = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = keys.get("tokenizer.ggml.add_space_prefix", True)
    if _is_phi3(keys):  # As its tokenizer.json, which transformers keeps.
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        own.normalizer = normalizers.Sequence(spaces)
    else:
        scheme = "first" if prefix else "never"
        own.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    own.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * prefix])
    return own


def _merges(ids: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece first joins the two neighbours whose piece has the highest score."""
    pieces = sorted(ids, key=lambda piece: -scores[ids[piece]])
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in ids and right in ids]
