"""A decoder in the operators of the C kernels, whose weights lie in panels.

The precision, float32 or int16, is the type of the weight products. All else is float32.
"""

from typing import Any

from onnx_ir import Value

from logitree_nodes.graphs.flow import Flow
from logitree_nodes.graphs.operators.attention import attention
from logitree_nodes.graphs.operators.experts import experts
from logitree_nodes.graphs.operators.head import head
from logitree_nodes.graphs.operators.product import product
from logitree_nodes.graphs.operators.rotation import rotation
from logitree_nodes.graphs.operators.store import scatter
from logitree_nodes.models.decoder import Attention, Experts, KeysValues, Linear, Recurrence


class CpuFlow(Flow):
    def product(self, rows: Value, *linears: Linear, **options: Any) -> Value:
        return product(self.graph, rows, linears, self.precision, **options)[0]

    def decays_and_rates(self, rows: Value, layer: Recurrence) -> list[Value]:
        return product(self.graph, rows, [layer.decay, layer.rate], self.precision)

    def attend(self, rows: Value, layer: Attention) -> Value:
        if (kept := layer.kept) in self.filled:
            queries = self.product(rows, layer.query)
        else:
            [queries] = self._keep(rows, kept, layer.query)
        queries = self._turned(self.norm(queries, layer.query_norm), kept, layer.heads)
        if layer.query_factors:
            factors = self.graph.op("Gather", layer.query_factors, self.positions)
            queries = self.graph.op("Mul", queries, factors)
        return attention(
            self.graph,
            queries,
            self.filled[kept],
            self.layout,
            self.moving(kept.rotary) if kept.rotary else None,
            heads=layer.heads,
            kv_heads=kept.heads,
            scale=layer.scale,
            window=layer.window,
            cap=layer.cap,
        )

    def keep(self, rows: Value, layer: Attention) -> None:
        self._keep(rows, layer.kept)

    def consult(self, rows: Value, router_rows: Value, layer: Experts, onto: Value | None) -> Value:
        [logits] = product(self.graph, router_rows, [layer.router], "float32")
        return self.sum(onto, experts(self.graph, rows, logits, layer, self.precision))

    def store(self, name: str, rows: Value, width: int) -> None:
        self._written(self.pool(name, width), rows)

    def end(self, rows: Value) -> None:
        head(self.graph, rows, self.decoder.head, self.precision, self.decoder.logit_cap)

    def _keep(self, rows: Value, kept: KeysValues, *others: Linear) -> list[Value]:
        """The results are those of the other linears, which share the product."""
        linears = kept.key, kept.value, *others
        keys, values, *results = product(self.graph, rows, linears, self.precision)
        keys = self._turned(self.norm(keys, kept.key_norm), kept, kept.heads)
        fresh = keys, self.norm(values, kept.value_norm)
        self.filled[kept] = list(map(self._written, self.pools(kept), fresh))
        return results

    def _written(self, pool: Value, rows: Value) -> Value:
        return self.graph.update(pool, *scatter(self.graph, rows, pool, self.slots))

    def _turned(self, rows: Value, kept: KeysValues, heads: int) -> Value:
        if not kept.rotary:
            return rows
        return rotation(self.graph, rows, self.places, self.waves(kept.rotary), heads)
