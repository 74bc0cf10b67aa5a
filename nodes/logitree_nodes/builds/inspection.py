"""What a model would take, from its settings and the headers of its weights."""

import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from logitree_nodes.builds.build import described, export_context, graphs_of
from logitree_nodes.builds.exports import ExportFile
from logitree_nodes.builds.gguf_files import shards
from logitree_nodes.builds.origin import Origin
from logitree_nodes.builds.plan import plan
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.source import export_names
from logitree_nodes.builds.store import located
from logitree_nodes.builds.tokens import write_tokenizer
from logitree_nodes.models.checkpoint import Checkpoint, Weights
from logitree_nodes.models.checkpoint.adapter import ADAPTER_WEIGHTS, Adapter
from logitree_nodes.models.checkpoint.gguf import Gguf
from logitree_nodes.models.checkpoint.quantised import quantisation
from logitree_nodes.models.decoder import Decoder
from logitree_nodes.runtime.disk import reading
from logitree_nodes.runtime.node import ModelError

BUILDS = {
    "float32": Recipe("float32"),
    "int16": Recipe("int16"),
    "float32 on a GPU": Recipe("float32", for_gpu=True),
    "bfloat16": Recipe("bfloat16"),
    "float16": Recipe("float16"),
}


class Sizes(NamedTuple):
    """In bytes."""

    weights: int
    token: int = 0  # Of cache.
    state: int = 0  # Of cache, for each place at which recurrent layers are kept.
    context: int = 0  # Of the pool, for one full one.


@dataclass(frozen=True)
class Report:
    family: str
    context: int
    builds: dict[str, Sizes | ModelError]
    wrapper: str | None = None
    base: str | None = None
    widened: str | None = None  # Its GGUF file, or its method of quantisation.
    export: str | None = None
    is_checked: bool = True  # Not the graph of an export on the Hub, which may hold its weights.


def inspect(model: str, recipe: Recipe) -> Report:
    """Raises what a build would, unless only the values of the weights can show it."""
    source, recipe = located(model, recipe)
    with reading(model), TemporaryDirectory() as scratch:
        origin, export, lora, base, name = plan(source, recipe)
        gguf = Gguf([origin.outline(x, Path(scratch)) for x in shards(name)]) if name else None
        checkpoint = Checkpoint(origin.folder, _adapter(lora) if lora else None, gguf)
        card = write_tokenizer(checkpoint, Path(scratch))
        if export:
            return _of_export(checkpoint, origin, export, recipe)
        decoder = described(checkpoint, Weights(checkpoint, origin.tensors), recipe, card)
    builds = {kind: _sizes(decoder, build) for kind, build in BUILDS.items()}
    how = quantisation(checkpoint.config)
    stored = how.quant_method if how else name
    return Report(_family(checkpoint), decoder.context, builds, checkpoint.wrapper, base, stored)


def _adapter(origin: Origin) -> Adapter:
    return Adapter(origin.folder, origin.tensors(origin.folder / ADAPTER_WEIGHTS))


def _sizes(decoder: Decoder, recipe: Recipe) -> Sizes | ModelError:
    try:
        graphs = graphs_of(decoder, recipe).values()
    except ModelError as error:
        return error
    pools = {  # The axes that count slots have no fixed size.
        x.name: int(x.dtype.itemsize) * math.prod(n for n in x.shape if isinstance(n, int))
        for graph in graphs
        for x in graph.inputs
        if x.name and x.name.startswith(("pool.", "states.")) and x.dtype and x.shape
    }
    state = sum(size for name, size in pools.items() if name.startswith("states."))
    token = sum(pools.values()) - state
    weights = sum(graph.weight_bytes for graph in graphs)
    return Sizes(weights, token, state, decoder.context * token)


def _of_export(checkpoint: Checkpoint, origin: Origin, export: str, recipe: Recipe) -> Report:
    if is_here := origin.is_local or (origin.folder / export).exists():
        width, _ = ExportFile(origin.folder / export).sizes()
        names = export_names(origin.folder, export)
    elif export in origin.names:  # Exporters name its data after it, as in model.onnx_data.
        width, names = None, [name for name in origin.names if name.startswith(export)]
    else:
        raise ModelError(f"the model has no {export}: pass another to --weights")
    sizes = Sizes(sum(map(origin.size, names)))
    context = export_context(checkpoint, width, recipe)
    return Report(_family(checkpoint), context, {"size": sizes}, export=export, is_checked=is_here)


def _family(checkpoint: Checkpoint) -> str:
    return str(checkpoint.config.get("model_type", "unknown"))
