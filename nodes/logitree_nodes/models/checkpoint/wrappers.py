"""The text model within a checkpoint that also has a vision or audio tower."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple


class _Defaults(NamedTuple):
    text_type: str
    tied: bool = False


# On text alone, each of these is its text model. Others are not: PaliGemma's prompt sees ahead.
WRAPPERS = {
    "gemma3": _Defaults("gemma3_text", tied=True),
    "gemma4": _Defaults("gemma4_text", tied=True),
    "idefics3": _Defaults("llama"),
    "internvl": _Defaults("qwen2", tied=True),
    "llava": _Defaults("llama"),
    "llava_next": _Defaults("llama"),
    "llava_onevision": _Defaults("qwen2"),
    "mistral3": _Defaults("mistral", tied=True),
    "qwen2_audio": _Defaults("qwen2"),
    "qwen3_5": _Defaults("qwen3_5_text"),
    "qwen3_5_moe": _Defaults("qwen3_5_moe_text"),
    "smolvlm": _Defaults("llama"),
    "voxtral": _Defaults("llama"),
}

_OF_THE_WHOLE = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "state_tokens", "tokenizer_class"),
    *("architectures", "is_causal", "quantization_config"),
)
_TEXT = re.compile(r"^(model\.)?(language|text)_model\.(model\.)*")
_HEAD = "lm_head."


def text_config(outer: dict[str, Any]) -> dict[str, Any] | None:
    """None unless `outer` is the config of a wrapper."""
    defaults, inner = WRAPPERS.get(str(outer.get("model_type"))), outer.get("text_config")
    if not defaults or not isinstance(inner, dict):
        return None
    config = inner | {name: outer[name] for name in _OF_THE_WHOLE if outer.get(name) is not None}
    if defaults.text_type.endswith("_text") or not config.get("model_type"):
        config["model_type"] = defaults.text_type  # One with a type of its own takes no other.
    if outer.get("tie_word_embeddings", defaults.tied):  # Older files say so in text_config alone.
        config["tie_word_embeddings"] = True
    if outer["model_type"] == "gemma3":  # Its head has no cap, whatever the text model's has.
        config["final_logit_softcapping"] = None
    return config


def text_name(name: str) -> str:
    """What a tensor is called in a checkpoint of the text model alone."""
    rest, is_within = _TEXT.subn("", name)
    return f"model.{rest}" if is_within and not rest.startswith(_HEAD) else rest


def towers(names: Collection[str]) -> set[str]:
    """The outermost modules that text does not pass through, such as projectors."""
    is_wrapped = any(map(_TEXT.match, names))
    beside = (name for name in names if not _TEXT.match(name) and not name.startswith(_HEAD))
    return {"mtp", *map(outermost, beside if is_wrapped else ())}  # That predicts further ahead.


def outermost(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]
