"""One operator by itself, on the GPU and in numpy."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.metadata import AttentionMetadata
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.rewriting import Rewriter
from logitree_nodes.backends.cuda.rows import Rows
from logitree_nodes.backends.cuda.runner import Runner
from logitree_nodes.backends.cuda.staging import Placed, Staging
from logitree_nodes.backends.cuda.weights import array_of
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.pool import POOLS
from logitree_nodes.graphs.graph import Body, Graph, data_type
from logitree_nodes.runtime.arrays import Array


class Trial:
    """Operands go by names: `rows.N` if they have a row for each token, `weight.N`, and for a pool
    or a part of the layout that of the model's own graph."""

    def __init__(self, operator: Operator, form: str, device: Device) -> None:
        attributes, replaced = operator.on_trial()
        self.operator, self._attributes = operator, operator.attributes | attributes
        self.names = [x and _name(operator, at, x) for at, x in enumerate(operator.operands)]
        self._weights = {
            name: ir.tensor(replaced[at]) if at in replaced else value.const_value
            for at, (name, value) in enumerate(zip(self.names, operator.operands, strict=True))
            if value and value.const_value
        }
        self._staging, self._pools = Staging(operator.gpu), dict[str, Placed]()
        self._runner, self._rows = self._lowered(form, device)

    def expected(self, arrays: Mapping[str, Array], layout: AttentionMetadata) -> dict[str, Array]:
        given = {name: array_of(tensor) for name, tensor in self._weights.items()} | dict(arrays)
        given |= layout.inputs({x for x in self.names if x and x not in given}, None)
        operands = [given.get(name or "") for name in self.names]
        results = evaluate(self.operator.body, operands, self._attributes)
        return dict(zip(self._results, results, strict=True))

    def run(self, arrays: Mapping[str, Array], layout: AttentionMetadata) -> dict[str, Array]:
        """Pools that are not given stay as the last run left them."""
        gpu, operator = self.operator.gpu, self.operator
        for name in (name for name in arrays if name.startswith(POOLS)):
            pool = operator.to_pool(self.names.index(name), arrays[name])
            self._pools[name] = Placed(Tensor(Buffer.of(gpu, pool), pool.dtype.name), pool.shape)
        self._runner.use(self._pools)
        inputs = {name: arrays[name] for name in self._runner.inputs if name in arrays}
        inputs |= layout.inputs([x for x in self._runner.inputs if x not in arrays], None)
        with self._staging as staging:
            outputs = self._runner.queue(staging.send(inputs))
        found = {}
        for name in self._results:
            if placed := self._pools.get(pool_name := name.removesuffix(".out")):
                raw = driver.fetch(placed.tensor.address, placed.shape, placed.tensor.dtype)
                found[name] = operator.from_pool(self.names.index(pool_name), raw)
            elif isinstance(self._rows, Rows):
                found[name] = _widened(self._rows, *outputs)
        return found

    @property
    def _results(self) -> list[str]:
        return [x.name or "" for x in self.operator.call.outputs]

    def _lowered(self, form: str, device: Device) -> tuple[Runner, Rows | Tensor]:
        graph, original, values = Graph(), self.operator, dict[str | None, Any]({None: None})
        for name, real in zip(self.names, original.operands, strict=True):
            if name and name in self._weights:
                tensor = self._weights[name]
                values[name] = ir.Value(name=name, const_value=tensor)
            elif name and name.startswith(POOLS):
                values[name] = graph.input(name, real.dtype, "capacity", real.shape[1])
            elif name and name not in values:
                dtype = ir.DataType.FLOAT if name.startswith("rows.") else ir.DataType.INT64
                values[name] = graph.input_of_any_rank(name, dtype)
        kind, operands = original.call.op_type, [values[name] for name in self.names]
        results = graph.ops(kind, len(self._results), *operands, **self._attributes)
        for result, name in zip(results, self._results, strict=True):
            graph.output_of_any_rank(result, name, ir.DataType.FLOAT)
        rewriter = Rewriter(model := graph.model())
        operator = type(original)(model.graph[0], len(operands), original.gpu, original.weights)
        [rows, *_] = rewriter.replace(operator, form)
        if isinstance(rows, Rows) and rows.scales and isinstance(rows.scales.at, ir.Value):
            model.graph.outputs.append(rows.scales.at)
        return Runner(rewriter.finished(), device), rows


def evaluate(body: Body, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Array]:
    graph, feeds = Graph(), {f"x{at}": x for at, x in enumerate(operands) if x is not None}
    inputs = {
        name: graph.input_of_any_rank(name, data_type(x.dtype.name)) for name, x in feeds.items()
    }
    values = [inputs.get(f"x{at}") for at in range(len(operands))]
    for at, result in enumerate(body(graph, *values, **attributes)):
        graph.output_of_any_rank(result, f"y{at}", ir.DataType.FLOAT)
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(onnx.load_from_string(graph.to_bytes()))
        return cast(list[Array], evaluator.run(None, feeds))


def _name(operator: Operator, place: int, value: ir.Value) -> str:
    """An operand that is computed from the layout is a row of some table, so a position will do."""
    if place in operator.widths:
        return f"rows.{place}"
    if value.const_value is not None:
        return f"weight.{place}"
    is_named = value.is_graph_input() or value.is_graph_output()
    return cast(str, value.name) if is_named else "positions"


def _widened(rows: Rows, *outputs: Any) -> Array:
    data = driver.fetch(outputs[0].data_ptr(), outputs[0].shape(), rows.data.dtype)
    terms = data.reshape(len(data), -1, rows.stride)[..., : rows.width].astype(np.float32)
    scales = driver.fetch(outputs[1].data_ptr(), [len(data), 1], "float32") if rows.scales else 1
    return np.asarray(terms.sum(axis=1) * scales)
