"""A decoder in the operators of the CUDA kernels, whose weights lie as in its checkpoint.

The precision is that of the weight products, and of the cached keys and values. The residual
stream and its norms are float32.
"""

from typing import Any

from onnx_ir import Value

from logitree_nodes.graphs.flow import Flow
from logitree_nodes.graphs.graph import data_type
from logitree_nodes.graphs.operators.matrices import logits, matrix_experts, matrix_product
from logitree_nodes.graphs.operators.self_attention import (
    AttentionAttributes,
    Operands,
    self_attention,
)
from logitree_nodes.graphs.operators.store import store
from logitree_nodes.models.decoder import Attention, Decoder, Experts, Linear, Norm


class GpuFlow(Flow):
    def __init__(self, decoder: Decoder, precision: str) -> None:
        super().__init__(decoder, precision)
        self.kept_type = data_type(precision)

    def product(self, rows: Value, *linears: Linear, **options: Any) -> Value:
        return matrix_product(self.graph, rows, linears, self.precision, **options)

    def norm_heads(self, rows: Value, weights: Norm, heads: int) -> Value:
        """The kernel takes a row to be as wide as the scale."""
        [size] = weights.scale.shape
        normed = self.norm(self.graph.op("Reshape", rows, [-1, size]), weights)
        return self.graph.op("Reshape", normed, [-1, heads * size])

    def attend(self, rows: Value, layer: Attention) -> Value:
        return self._attention(rows, layer, attends=True)[0]

    def keep(self, rows: Value, layer: Attention) -> None:
        self._attention(rows, layer, attends=False)

    def consult(self, rows: Value, router_rows: Value, layer: Experts, onto: Value | None) -> Value:
        routed = matrix_product(self.graph, router_rows, [layer.router], "float32")
        return matrix_experts(self.graph, rows, routed, layer, self.precision, onto)

    def store(self, name: str, rows: Value, width: int) -> None:
        pool = self.pool(name, width)
        self.graph.update(pool, store(self.graph, rows, pool, self.slots))

    def end(self, rows: Value) -> None:
        logits(self.graph, rows, self.decoder.head, self.precision, self.decoder.logit_cap)

    def _attention(self, rows: Value, layer: Attention, *, attends: bool) -> list[Value]:
        kept, rotary, keeps = layer.kept, layer.kept.rotary, layer.kept not in self.filled
        linears = [layer.query] * attends + [kept.key, kept.value] * keeps
        norms = [layer.query_norm] * attends + [kept.key_norm, kept.value_norm] * keeps
        kinds = {(x.scale.shape, x.epsilon) for x in norms if x}
        epsilon = min((epsilon for _, epsilon in kinds), default=0.0)
        if kinds <= {((kept.head_size,), epsilon)} and not any(x.bias for x in norms if x):
            rows, scales = self.product(rows, *linears), [x and x.scale for x in norms]
        else:  # The operator's own norms will not do, as for OLMo's, which span all the heads.
            parts = map(self.norm, (self.product(rows, x) for x in linears), norms)
            rows, scales = self.graph.op("Concat", *parts, axis=1), [None] * len(norms)
        pools = self.filled.get(kept) or self.pools(kept)
        tables = [*self.waves(rotary)[:2], *self.moving(rotary)[:2]] if rotary else [None] * 4
        scales = [None] * (not attends) + scales + [None, None] * (not keeps)
        places, factors = self.places if rotary else None, layer.query_factors if attends else None
        operands = Operands[Any]._make(
            [rows, *pools, self.slots, places, *tables, *scales, factors]
        )
        settings = AttentionAttributes(
            precision=self.precision,
            attends=int(attends),
            keeps=int(keeps),
            heads=layer.heads,
            kv_heads=kept.heads,
            size=kept.head_size,
            scale=float(layer.scale),
            window=layer.window or 0,
            cap=float(layer.cap or 0),
            epsilon=epsilon,
            pairs=len(rotary.frequencies) if rotary else 0,
            interleaved=int(bool(rotary and rotary.interleaved)),
        )
        results = self_attention(self.graph, operands, self.layout, settings)
        if keeps:
            self.filled[kept] = list(map(self.graph.update, pools, results[-2:]))
        return results
