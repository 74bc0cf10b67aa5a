"""A built model's tokenizer, and what its card says of tokens."""

import json
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from logitree_nodes.builder.tokenizer_folder import SETTINGS_FILE, read_tokenizer
from logitree_nodes.graphs.checkpoint import Checkpoint
from logitree_nodes.runtime.card import TOKENIZER_FILE, Card, StateTokens
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.scoring.rules import BANNED_NAMES
from logitree_nodes.text.tokenizer_file import automatic_bos, lowest_ids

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


class _Templates(msgspec.Struct):
    chat_template: str | list[dict[str, str]] | None = None


def write_tokenizer(checkpoint: Checkpoint, target: Path) -> Card:
    """A card that knows the special tokens, and not yet the sizes."""
    config, path = checkpoint.settings(_Config), target / TOKENIZER_FILE
    tokenizer, named = read_tokenizer(checkpoint)
    path.write_text(tokenizer.to_str(), encoding="utf-8")
    bos_id = automatic_bos(tokenizer)
    if bos_id is None:
        bos_id = _special_id(named, tokenizer, "bos_token", config.bos_token_id)
    return Card(
        vocabulary=0,
        context=0,
        banned_ids=lowest_ids(path, BANNED_NAMES),
        bos_id=bos_id,
        eos_id=_special_id(named, tokenizer, "eos_token", config.eos_token_id),
        end_ids=_end_ids(checkpoint, config),
        state_tokens=config.state_tokens,
        chat_template=_chat_template(checkpoint),
        special_tokens={role: token for role, token in named.items() if token},
        unapplied=_unapplied(checkpoint),
    )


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


def _unapplied(checkpoint: Checkpoint) -> tuple[str, ...]:
    stored = checkpoint.read_json(_GENERATION) if checkpoint.has(_GENERATION) else {}
    return tuple(
        f"{name}={json.dumps(stored[name])[:40]}"
        for name, neutral in _NEUTRAL.items()
        if stored.get(name) not in (None, [], neutral)
    )


def _chat_template(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has(name := "chat_template.jinja"):
        try:
            return (checkpoint.folder / name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError(f"{checkpoint.folder / name} is not UTF-8") from None
    if not checkpoint.has(SETTINGS_FILE):
        return None
    templates = checkpoint.settings(_Templates, SETTINGS_FILE).chat_template
    if isinstance(templates, list):
        return next((t.get("template") for t in templates if t.get("name") == "default"), None)
    return templates
