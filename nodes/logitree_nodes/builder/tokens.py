"""A built model's tokenizer, and what its card says of tokens."""

import shutil
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from logitree_nodes.graphs.checkpoint import Checkpoint
from logitree_nodes.runtime.card import TOKENIZER_FILE, Card, StateTokens
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.scoring.rules import BANNED_NAMES
from logitree_nodes.text.tokenizer_file import automatic_bos, load_tokenizer, lowest_ids


class _Config(msgspec.Struct):
    """The settings that every family spells alike."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    state_tokens: StateTokens | None = None


class _Templates(msgspec.Struct):
    chat_template: str | list[dict[str, str]] | None = None


def write_tokenizer(checkpoint: Checkpoint, target: Path) -> Card:
    """A card that knows the special tokens, and not yet the sizes."""
    config, path = checkpoint.settings(_Config), checkpoint.folder / TOKENIZER_FILE
    if not path.exists():
        raise ModelError(
            f"{checkpoint.folder} has no {TOKENIZER_FILE}: "
            "write one with the tokenizer's save_pretrained, or name the folder that has it"
        )
    tokenizer = load_tokenizer(path)
    shutil.copyfile(path, target / TOKENIZER_FILE)
    bos_id, named = automatic_bos(tokenizer), _named_tokens(checkpoint)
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
    )


def _end_ids(checkpoint: Checkpoint, config: _Config) -> tuple[int, ...]:
    """As transformers reads them. A chat model may have several."""
    if checkpoint.has("generation_config.json"):
        config = checkpoint.settings(_Config, "generation_config.json")
    ids = config.eos_token_id
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _special_id(
    named: dict[str, str | None], tokenizer: Tokenizer, role: str, in_config: int | list[int] | None
) -> int | None:
    """The tokenizer's own files decide, even that there is none. config.json is the fallback."""
    if role in named:
        return tokenizer.token_to_id(token) if (token := named[role]) else None
    return next(iter(in_config), None) if isinstance(in_config, list) else in_config


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str | None]:
    named = {}
    for name in filter(checkpoint.has, ("special_tokens_map.json", "tokenizer_config.json")):
        for role, token in checkpoint.read_json(name).items():
            token = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(token, str | None):
                named[role] = token
    return named


def _chat_template(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has(name := "chat_template.jinja"):
        try:
            return (checkpoint.folder / name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError(f"{checkpoint.folder / name} is not UTF-8") from None
    if not checkpoint.has(name := "tokenizer_config.json"):
        return None
    templates = checkpoint.settings(_Templates, name).chat_template
    if isinstance(templates, list):
        return next((t.get("template") for t in templates if t.get("name") == "default"), None)
    return templates
