"""A folder's tokenizer as transformers' AutoTokenizer puts it together from several files."""

import logging
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace
from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE

from logitree_nodes.models.checkpoint import Checkpoint
from logitree_nodes.models.checkpoint.gguf.vocabulary import QWEN3_5_WORDS
from logitree_nodes.runtime.card import TOKENIZER_FILE
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.text.tokenizer_file import load_tokenizer

T = TypeVar("T")

_log = logging.getLogger(__name__)

SETTINGS_FILE = "tokenizer_config.json"

_END = "<|endoftext|>"
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_USUAL = {  # By class: the token of a role that no file gives, if the vocabulary has it.
    "Gemma": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoX": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "Qwen3_5": {"eos": _END, "unk": _END, "pad": _END},
}
_CLASS_OF = {  # By family, where the files name none.
    **dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "Gemma"),
    **dict.fromkeys(["gpt2", "gptj", "opt"], "GPT2"),
    **dict.fromkeys(["gpt_neox", "olmoe"], "GPTNeoX"),
    **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2"),
    "qwen3_5_text": "Qwen3_5",
}
_ALWAYS = {  # Whatever class the files name.
    **dict.fromkeys(["mistral", "mistral3", "ministral", "ministral3", "mixtral"], ""),
    **dict.fromkeys(["granite", "olmo2", "olmo3", "phi3"], ""),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5"),
    "qwen2": "Qwen2",
}


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def added(self) -> AddedToken:
        normalized = not self.special if self.normalized is None else self.normalized
        return AddedToken(**asdict(replace(self, normalized=normalized)))


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, _Token] | None = None
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool = False


class FolderTokenizer(NamedTuple):
    tokenizer: Tokenizer
    named: dict[str, str | None]  # By role, such as bos_token. None says that it has none.
    usual: dict[str, str]  # What its class gives the other roles.


def read_tokenizer(checkpoint: Checkpoint) -> FolderTokenizer:
    stored = checkpoint.read_json(SETTINGS_FILE) if checkpoint.has(SETTINGS_FILE) else {}
    settings = _typed(stored, _Settings, SETTINGS_FILE)
    kind = _class(checkpoint, settings)
    tokenizer = _base(checkpoint, kind)
    _apply_class(tokenizer, kind, settings)
    if checkpoint.has(name := "special_tokens_map.json"):
        is_older = settings.added_tokens_decoder is None  # Then that file has the last word.
        mapped = checkpoint.read_json(name)
        stored = stored | mapped if is_older else mapped | stored
    named, special = _special_tokens(stored)
    usual = {
        f"{role}_token": name
        for role, name in _USUAL.get(kind, {}).items()
        if f"{role}_token" not in named and tokenizer.token_to_id(name) is not None
    }
    special += [_Token(name, special=True) for name in usual.values()]
    numbered = settings.added_tokens_decoder
    if numbered is None and checkpoint.has(name := "added_tokens.json"):
        ids = _typed(checkpoint.read_json(name), dict[str, int], name)
        known, names = _added_names(tokenizer), {token.content for token in special}
        numbered = {at: _Token(x, special=x in names) for x, at in ids.items() if x not in known}
    _add(tokenizer, numbered or {}, special)
    if settings.add_bos_token and not checkpoint.has(TOKENIZER_FILE):
        bos = named.get("bos_token") or _END
        ids_of = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=ids_of)
    tokenizer.encode_special_tokens = settings.split_special_tokens
    return FolderTokenizer(tokenizer, named, usual)


def _class(checkpoint: Checkpoint, settings: _Settings) -> str:
    family = str(checkpoint.config.get("model_type"))
    name = settings.tokenizer_class or checkpoint.config.get("tokenizer_class")
    if family in _ALWAYS and not checkpoint.gguf:
        return _ALWAYS[family]
    if not isinstance(name, str):
        return _CLASS_OF.get(family, "")
    return name.removesuffix("Fast").removesuffix("Tokenizer").replace("CodeGen", "GPT2")


def _base(checkpoint: Checkpoint, kind: str) -> Tokenizer:
    if checkpoint.gguf:
        return checkpoint.gguf.tokenizer()
    if checkpoint.has(TOKENIZER_FILE):
        return load_tokenizer(checkpoint.folder / TOKENIZER_FILE)
    paths = [checkpoint.folder / name for name in ("vocab.json", "merges.txt")]
    if kind != "GPT2" or not all(path.exists() for path in paths):
        raise ModelError(
            f"{checkpoint.folder} has no {TOKENIZER_FILE}, and tokenizer.model and tekken.json are "
            f"not read: copy it and {SETTINGS_FILE} from the base model. Or convert a "
            "tokenizer.model: with transformers, sentencepiece and protobuf installed, run "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    try:
        tokenizer = Tokenizer(BPE.from_file(*map(str, paths)))
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"cannot read {paths[0]} with merges.txt: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _apply_class(tokenizer: Tokenizer, kind: str, settings: _Settings) -> None:
    """Where a dummy space goes, and Qwen3.5's words, which Qwen2's class may have saved as its own.

    In transformers every class discards the file's own way to split words. That is what the model
    was trained with, so here it stays.
    """
    splitter, prefix = tokenizer.pre_tokenizer, settings.add_prefix_space
    is_plain = kind in ("GPT2", "GPTNeoX") and isinstance(splitter, pre_tokenizers.ByteLevel)
    if is_plain and prefix is not None:
        splitter.add_prefix_space = prefix
    if kind == "Qwen3_5" and isinstance(splitter, pre_tokenizers.Sequence):
        words = pre_tokenizers.Split(Regex(QWEN3_5_WORDS), "isolated")
        own = [words if isinstance(x, pre_tokenizers.Split) else x for x in iter(splitter)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(own)
    if kind == "Llama" and getattr(tokenizer.model, "byte_fallback", False):
        prefix = settings.add_prefix_space is not False
        scheme = "never" if not prefix else "always" if settings.legacy else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * prefix])


def _special_tokens(stored: dict[str, Any]) -> tuple[dict[str, str | None], list[_Token]]:
    """The names by role, and all special tokens in the order in which new ones get their ids."""
    extra, older = stored.get("extra_special_tokens"), stored.get("additional_special_tokens")
    roles = {
        role: stored[role]
        for role in (*_ROLES, *stored)
        if role.endswith("_token") and isinstance(stored.get(role, False), str | dict | None)
    }
    if isinstance(extra, dict):
        roles, extra = roles | extra, None
    listed = _typed(extra or older or [], list[Any], "the list of special tokens")
    given = _typed([*filter(None, roles.values()), *listed], list[str | _Token], "a special token")
    special = [_Token(token) if isinstance(token, str) else token for token in given]
    named = {role: x["content"] if isinstance(x, dict) else x for role, x in roles.items()}
    return named, [replace(token, special=True) for token in special]


def _add(tokenizer: Tokenizer, numbered: dict[int, _Token], special: list[_Token]) -> None:
    tokenizer.add_tokens([token.added() for _, token in sorted(numbered.items())])
    for stated, token in numbered.items():
        if (given := tokenizer.token_to_id(token.content)) != stated:
            _log.warning(
                "The added token %r has the id %s, as in transformers, though its file says %d",
                *(token.content, given, stated),
            )
    known = _added_names(tokenizer)
    for token in special:
        if token.content not in known:
            known.add(token.content)
            tokenizer.add_tokens([token.added()])


def _added_names(tokenizer: Tokenizer) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _typed(value: object, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ModelError(f"{name} has a setting that logitree cannot use: {error}") from None
