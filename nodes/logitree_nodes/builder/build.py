"""From a checkpoint to the files of a built model."""

import dataclasses
import logging
import shutil
from pathlib import Path

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer
from tqdm import tqdm

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.export import Export
from logitree_nodes.builder.exports import ExportFile
from logitree_nodes.builder.recipe import Recipe
from logitree_nodes.builder.source import chosen_export, file_names
from logitree_nodes.graphs import skeleton
from logitree_nodes.graphs.checkpoint import Checkpoint, Weights
from logitree_nodes.graphs.decoder import Size
from logitree_nodes.graphs.families import family_of
from logitree_nodes.runtime.card import HEAD_FILE, TOKENIZER_FILE, TRUNK_FILE, Card, StateTokens
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.scoring.rules import BANNED_NAMES
from logitree_nodes.text.tokenizer_file import automatic_bos, load_tokenizer, lowest_ids

_log = logging.getLogger(__name__)

_ASSUMED_CONTEXT = 1024


class _Config(msgspec.Struct):
    """The settings that every family spells alike."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    state_tokens: StateTokens | None = None


class _Templates(msgspec.Struct):
    chat_template: str | list[dict[str, str]] | None = None


class _Context(msgspec.Struct):
    """The context of an export, as its family may spell it."""

    max_position_embeddings: Size | None = None
    n_positions: Size | None = None
    max_seq_len: Size | None = None
    original_max_position_embeddings: Size | None = None  # Of LongRoPE, which a trace stops at.


def build(source: Path, target: Path, recipe: Recipe, name: str) -> None:
    """Write the graphs, the tokenizer and the card of the checkpoint in `source`."""
    checkpoint = Checkpoint(source)
    export = chosen_export(checkpoint, file_names(source), recipe)
    card = replace(_token_card(checkpoint), name=name)
    if export:
        card = _copy_export(checkpoint, export, recipe, card, target)
    else:
        card = _write_graphs(checkpoint, recipe, card, target)
    shutil.copyfile(source / TOKENIZER_FILE, target / TOKENIZER_FILE)
    card.write(target)


def _write_graphs(checkpoint: Checkpoint, recipe: Recipe, card: Card, target: Path) -> Card:
    weights, state = Weights(checkpoint), card.state_tokens
    decoder = family_of(checkpoint)(checkpoint, weights, state.count if state else 0)
    decoder = dataclasses.replace(decoder, context=_context(decoder.context, recipe))
    if unused := weights.unused():
        _log.warning("config.json has no use for %d tensors, such as %s", len(unused), unused[0])
    graphs = {
        TRUNK_FILE: skeleton.trunk(decoder, recipe.precision, plain=recipe.plain),
        HEAD_FILE: skeleton.head(decoder, recipe.precision, plain=recipe.plain),
    }
    total = sum(graph.weight_bytes for graph in graphs.values())
    with tqdm(desc="Building", total=total, unit="B", unit_scale=True) as progress:
        for name, graph in graphs.items():
            graph.save(target / name, progress.update)
    return replace(
        card,
        vocabulary=decoder.head.weight.shape[1],
        context=decoder.context,
        precision=recipe.precision,
        for_kernels=not recipe.plain,
        head_size=decoder.layers[0].query.weight.shape[1] // decoder.heads,
        rotary=decoder.rotary is not None,
    )


def _copy_export(
    checkpoint: Checkpoint, name: str, recipe: Recipe, card: Card, target: Path
) -> Card:
    export = ExportFile(checkpoint.folder / name)
    width, vocabulary = export.sizes()
    limits = width, *msgspec.structs.astuple(checkpoint.settings(_Context))
    if not (limit := min(filter(None, limits), default=recipe.context)):
        _log.warning("Assuming a context of %d tokens: set it with --context", _ASSUMED_CONTEXT)
    context = _context(limit or _ASSUMED_CONTEXT, recipe)
    export.copy_into(target)
    vocabulary = vocabulary or Export(target, Device()).vocabulary
    return replace(card, vocabulary=vocabulary, context=context, padded=True)


def _context(limit: int, recipe: Recipe) -> int:
    if recipe.context is not None and not 1 <= recipe.context <= limit:
        raise ModelError(f"--context must be from 1 to this model's {limit}, not {recipe.context}")
    return recipe.context or limit


def _token_card(checkpoint: Checkpoint) -> Card:
    """A card that knows the special tokens, and not yet the sizes."""
    config, path = checkpoint.settings(_Config), checkpoint.folder / TOKENIZER_FILE
    if not path.exists():
        raise ModelError(
            f"{checkpoint.folder} has no {TOKENIZER_FILE}: "
            "write one with the tokenizer's save_pretrained, or name the folder that has it"
        )
    tokenizer = load_tokenizer(path)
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
