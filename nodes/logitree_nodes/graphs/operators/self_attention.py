"""SelfAttention: all that lies between a layer's first product and its last, in a build for a GPU.

A row has a token's queries if the operator `attends`, and then its keys and values if it `keeps`
them. Each is normed head by head, and queries and keys are turned to their place.
"""

from typing import Any, Generic, NamedTuple, TypeVar

from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph, Operand, data_type
from logitree_nodes.graphs.operators.attention import TileInputs, attend
from logitree_nodes.graphs.operators.norm import normalise_heads
from logitree_nodes.graphs.operators.rotation import turn_to
from logitree_nodes.graphs.operators.store import scatter

T = TypeVar("T", covariant=True)


class Operands(NamedTuple, Generic[T]):
    """Those of a `TileInputs` follow."""

    rows: T
    keys: T  # The pools, [slots, width], in the operator's precision.
    values: T
    slots: T
    places: T | None  # Each token's row in the tables of waves.
    cosines: T | None
    sines: T | None
    moving_cosines: T | None  # With an amplitude of 1.
    moving_sines: T | None
    query_scale: T | None  # Of RMSNorm.
    key_scale: T | None
    value_scale: T | None
    query_factors: T | None


class AttentionAttributes(NamedTuple):
    precision: str
    attends: int
    keeps: int
    heads: int
    kv_heads: int
    size: int
    scale: float
    window: int  # Or 0.
    cap: float  # Or 0.
    epsilon: float
    pairs: int  # That are turned.
    interleaved: int

    @property
    def widths(self) -> list[int]:
        """Of the parts of a row."""
        counts = [self.heads] * self.attends + [self.kv_heads] * 2 * self.keeps
        return [count * self.size for count in counts]


def self_attention(
    graph: Graph, operands: Operands[Operand], layout: TileInputs, settings: AttentionAttributes
) -> list[Value]:
    """The mixed values if it attends, and then both pools if it keeps."""
    return graph.call("SelfAttention", place_and_attend, *operands, *layout, **settings._asdict())


def place_and_attend(graph: Graph, *operands: Any, **attributes: Any) -> list[Value]:
    count, own = len(Operands._fields), AttentionAttributes(**attributes)
    x, layout = Operands[Value](*operands[:count]), TileInputs(*operands[count:])
    parts = graph.ops("Split", len(own.widths), x.rows, own.widths, axis=1)
    turning: dict[str, Any] = (
        {"pairs": own.pairs, "interleaved": own.interleaved} if own.pairs else {}
    )

    def placed(rows: Value, scale: Value | None, heads: int = 0) -> Value:
        if scale is not None:
            [rows] = normalise_heads(graph, rows, scale, None, epsilon=own.epsilon)
        if heads and x.cosines is not None:
            [rows] = turn_to(graph, rows, x.places, x.cosines, x.sines, heads=heads, **turning)
        return rows

    pools = [x.keys, x.values]
    if own.keeps:
        fresh = placed(parts[-2], x.key_scale, own.kv_heads), placed(parts[-1], x.value_scale)
        narrow = (graph.cast(rows, data_type(own.precision)) for rows in fresh)
        pools = [scatter(graph, *pair, x.slots)[0] for pair in zip(narrow, pools, strict=True)]
    if not own.attends:
        return pools
    queries = placed(parts[0], x.query_scale, own.heads)
    if x.query_factors is not None:
        queries = graph.op("Mul", queries, graph.op("Gather", x.query_factors, layout.positions))
    shape = {name: attributes[name] for name in ("heads", "kv_heads", "scale", "window", "cap")}
    others = *layout, x.moving_cosines, x.moving_sines
    mixed = attend(graph, queries, pools[0], pools[1], *others, **shape, **turning)
    return mixed + pools * own.keeps
