"""A built model's tokenizer, and what its card says of tokens."""

import json
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace
from tokenizers import Tokenizer

from logitree_nodes.builds.tokenizer_folder import SETTINGS_FILE, read_tokenizer
from logitree_nodes.models.checkpoint import Checkpoint
from logitree_nodes.runtime.card import TOKENIZER_FILE, Card, StateTokens
from logitree_nodes.runtime.generation_config import GenerationConfig
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.scoring.rules import BANNED_NAMES
from logitree_nodes.text.tokenizer_file import automatic_bos, lowest_ids
from logitree_nodes.text.words import word_starts

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_GENERATION = "generation_config.json"
# What in that file changes transformers' choice of a token, unless it has this value.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty", "num_beams"], 1),
    **dict.fromkeys(["top_k", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]),
    **dict.fromkeys(["stop_strings", "forced_bos_token_id", "forced_eos_token_id"]),
}


class _Config(msgspec.Struct):
    """The settings that every family spells alike."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    state_tokens: StateTokens | None = None
    text_config: "_Config | None" = None  # Beside a vision tower.


class _Templates(msgspec.Struct):
    chat_template: str | list[dict[str, str]] | dict[str, str] | None = None


def write_tokenizer(checkpoint: Checkpoint, target: Path) -> Card:
    """A card that knows the special tokens, and not yet the sizes."""
    config, path = _config(checkpoint), target / TOKENIZER_FILE
    tokenizer, named, usual = read_tokenizer(checkpoint)
    path.write_text(tokenizer.to_str(), encoding="utf-8")
    bos_id, templates = automatic_bos(tokenizer), _chat_templates(checkpoint)
    if bos_id is None:
        bos_id = _special_id(named, tokenizer, "bos_token", config.bos_token_id)
    settings = checkpoint.read_json(_GENERATION) if checkpoint.has(_GENERATION) else {}
    return Card(
        vocabulary=0,
        context=0,
        banned_ids=lowest_ids(path, BANNED_NAMES),
        bos_id=bos_id,
        eos_id=_special_id(named, tokenizer, "eos_token", config.eos_token_id),
        end_ids=_end_ids(checkpoint, config),
        state_tokens=config.state_tokens,
        chat_template=templates.pop("default", None),
        named_templates=templates,
        special_tokens=usual | {role: token for role, token in named.items() if token},
        splits_special=tokenizer.encode_special_tokens,
        generation=(generation := GenerationConfig.among(settings)),
        unapplied=_unapplied(settings, generation),
        word_starts=word_starts(tokenizer),
    )


def _config(checkpoint: Checkpoint) -> _Config:
    config = checkpoint.settings(_Config)
    outer = {name: x for name, x in asdict(config).items() if x is not None}
    return replace(config.text_config or config, **outer)


def _end_ids(checkpoint: Checkpoint, config: _Config) -> tuple[int, ...]:
    """As transformers reads them. A chat model may have several."""
    if checkpoint.has(_GENERATION):
        config = checkpoint.settings(_Config, _GENERATION)
    ids = config.eos_token_id
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _special_id(
    named: dict[str, str | None], tokenizer: Tokenizer, role: str, in_config: int | list[int] | None
) -> int | None:
    """The tokenizer's own files decide, even that there is none. config.json is the fallback."""
    if role in named:
        return tokenizer.token_to_id(token) if (token := named[role]) else None
    return next(iter(in_config), None) if isinstance(in_config, list) else in_config


def _unapplied(stored: dict[str, object], applied: GenerationConfig) -> tuple[str, ...]:
    return tuple(
        f"{name}={json.dumps(stored[name])[:40]}"
        for name, neutral in _NEUTRAL.items()
        if stored.get(name) not in (None, [], neutral) and not applied.applies(name)
    )


def _chat_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """By name, from the first place that has any. chat_template.json is a processor's."""
    if files := {name: file for name, file in _TEMPLATE_FILES.items() if checkpoint.has(file)}:
        return {name: _text(checkpoint.path(file)) for name, file in files.items()}
    for file in SETTINGS_FILE, "chat_template.json":
        stored = checkpoint.settings(_Templates, file).chat_template
        if isinstance(stored, list):
            stored = {entry.get("name", ""): entry.get("template", "") for entry in stored}
        if stored:
            return {"default": stored} if isinstance(stored, str) else stored
    return {}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8") from None
