"""From a checkpoint to the files of a built model."""

import dataclasses
import logging
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace
from tqdm import tqdm

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.export.model import Export
from logitree_nodes.builds.exports import ExportFile
from logitree_nodes.builds.origin import file_names
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.source import checkpoint_in, chosen_export
from logitree_nodes.builds.tokens import write_tokenizer
from logitree_nodes.graphs import skeleton
from logitree_nodes.graphs.cpu_flow import CpuFlow
from logitree_nodes.graphs.gpu_flow import GpuFlow
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.models.checkpoint import Checkpoint, Weights
from logitree_nodes.models.decoder import Decoder, Size
from logitree_nodes.models.families import family_of
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.card import HEAD_FILE, TRUNK_FILE, Card
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

_ASSUMED_CONTEXT = 1024
_WRITERS = 4  # Of matrices, which go out in slabs. Panels are packed whole, one at a time.


class _Context(msgspec.Struct):
    """The context of an export, as its family may spell it."""

    max_position_embeddings: Size | None = None
    n_positions: Size | None = None
    max_seq_len: Size | None = None
    original_max_position_embeddings: Size | None = None  # Of LongRoPE, which a trace stops at.


def build(source: Path, target: Path, recipe: Recipe, name: str, fingerprint: str) -> None:
    """Write the graphs, tokenizer and card of the checkpoint in `source`, and their digests."""
    checkpoint = checkpoint_in(source, recipe)
    export = not checkpoint.gguf and chosen_export(checkpoint, file_names(checkpoint.base), recipe)
    card = replace(write_tokenizer(checkpoint, target), name=name, fingerprint=fingerprint)
    if recipe.chat_template:
        card = replace(card, chat_template=recipe.chat_template, named_templates={})
    if export:
        card = _copy_export(checkpoint, export, recipe, card, target)
    else:
        card = _write_graphs(checkpoint, recipe, card, target)
    card.write(target)
    digests.record(target)


def described(checkpoint: Checkpoint, weights: Weights, recipe: Recipe, card: Card) -> Decoder:
    state = card.state_tokens
    decoder = family_of(checkpoint)(checkpoint, weights, state.count if state else 0)
    decoder = dataclasses.replace(decoder, context=_context(decoder.context, recipe))
    if unused := weights.unused():
        _log.warning("config.json has no use for %d tensors, such as %s", len(unused), unused[0])
    return decoder


def _write_graphs(checkpoint: Checkpoint, recipe: Recipe, card: Card, target: Path) -> Card:
    decoder = described(checkpoint, Weights(checkpoint), recipe, card)
    graphs = graphs_of(decoder, recipe)
    total = sum(graph.weight_bytes for graph in graphs.values())
    with tqdm(desc="Building", total=total, unit="B", unit_scale=True) as progress:
        for name, graph in graphs.items():
            graph.save(target / name, progress.update, _WRITERS if recipe.in_matrices else 1)
    return replace(
        card,
        vocabulary=decoder.head.weight.shape[1],
        context=decoder.context,
        precision=recipe.precision,
        for_kernels=not recipe.in_matrices,
        for_cuda=recipe.in_matrices,
        head_size=min(kept.head_size for kept in decoder.kept),
        hidden_size=decoder.head.weight.shape[0],
        rotary=not decoder.learned_positions,
        short_context=decoder.short_context,
        recurrent=bool(decoder.recurrences),
    )


def graphs_of(decoder: Decoder, recipe: Recipe) -> dict[str, Graph]:
    flow = partial(GpuFlow if recipe.in_matrices else CpuFlow, decoder, recipe.precision)
    return {TRUNK_FILE: skeleton.trunk(flow()), HEAD_FILE: skeleton.head(flow())}


def _copy_export(
    checkpoint: Checkpoint, name: str, recipe: Recipe, card: Card, target: Path
) -> Card:
    export = ExportFile(checkpoint.folder / name)
    width, vocabulary = export.sizes()
    context = export_context(checkpoint, width, recipe)
    export.copy_into(target)
    vocabulary = vocabulary or Export(target, Device()).vocabulary
    return replace(card, vocabulary=vocabulary, context=context, padded=True)


def export_context(checkpoint: Checkpoint, width: int | None, recipe: Recipe) -> int:
    limits = width, *msgspec.structs.astuple(checkpoint.settings(_Context))
    if not (limit := min(filter(None, limits), default=recipe.context)):
        _log.warning("Assuming a context of %d tokens: set it with --context", _ASSUMED_CONTEXT)
    return _context(limit or _ASSUMED_CONTEXT, recipe)


def _context(limit: int, recipe: Recipe) -> int:
    if recipe.context is not None and not 1 <= recipe.context <= limit:
        raise ModelError(f"--context must be from 1 to this model's {limit}, not {recipe.context}")
    return recipe.context or limit
