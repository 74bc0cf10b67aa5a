"""Tries kernels on the GPU, with a model's own shapes and weights, before they serve.

What they should give is their operator's standard body, as ONNX's evaluator computes it in numpy.
A token must also have the same bits alone as in a batch, where it may meet other tiles.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.head import Head
from logitree_nodes.backends.cuda.layout import Layout
from logitree_nodes.backends.cuda.operators import Operator
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.rewriting import Rewriter
from logitree_nodes.backends.cuda.rows import Rows
from logitree_nodes.backends.cuda.runner import Runner
from logitree_nodes.backends.cuda.staging import Placed, Staging
from logitree_nodes.backends.cuda.weights import array_of
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.pool import POOLS, STATES
from logitree_nodes.engine.backend import Run
from logitree_nodes.graphs.graph import Body, Graph, data_type
from logitree_nodes.graphs.operators.matrices import capped_product
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.scoring.summary import Entries, Extras, Summary, summarise

# Of the largest result. They leave room for some roundings, and none for a wrong term.
_TOLERANCES = {"float32": 5e-5, "float16": 5e-3, "bfloat16": 4e-2}
_TRIED_IDS = 2000


class Wrong(Exception):
    """Its text completes "its kernel ..."."""


class Trial:
    """One operator by itself, on the GPU and in numpy. Operands go by their names."""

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

    def expected(self, arrays: Mapping[str, Array], layout: Layout) -> dict[str, Array]:
        given = {name: array_of(tensor) for name, tensor in self._weights.items()} | dict(arrays)
        given |= layout.inputs({x for x in self.names if x and x not in given}, None)
        results = evaluate(
            self.operator.body, [given.get(x or "") for x in self.names], self._attributes
        )
        return dict(zip(self._results, results, strict=True))

    def run(self, arrays: Mapping[str, Array], layout: Layout) -> dict[str, Array]:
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


def check(operator: Operator, form: str, device: Device) -> None:
    """A sequence goes on from the pool, a second forks from it, and a third sees moved keys."""
    trial, random = Trial(operator, form, device), np.random.default_rng(0)
    length, fork = operator.tried_tokens, operator.tried_tokens // 2
    path, branch, other = np.split(random.permutation(length + 9), [length, length + 3])
    shifts = np.array([0, 0, 5, 5, 0, 0]) if "key_shifts" in trial.names else None
    runs = [
        Run(other, np.arange(4, 6), shifts),
        Run(path, np.arange(3, length)),
        Run(np.concatenate([path[:fork], branch]), np.arange(fork, fork + 3)),
    ]
    states = {int(other[3]): 1, int(path[2]): 1, int(path[fork - 1]): 2, int(path[-2]): 3}
    rows = {
        f"rows.{at}": random.standard_normal((length + 2, width), np.float32)
        for at, width in operator.widths.items()
    }
    pools = {}
    for value in (x for x in operator.operands if x and x.name.startswith(POOLS)):
        height = 4 if value.name.startswith(STATES) else length + 9
        pool = random.standard_normal((height, value.shape[1]), np.float32)
        pool[0] = 0  # As is the state before any token.
        pools[value.name] = pool.astype(value.dtype.numpy())
    batch = trial.run(rows | pools, layout := Layout(runs, states))
    for name, expected in trial.expected(rows | pools, layout).items():
        _agree(
            batch[name], expected, form if form in ("float16", "bfloat16") else operator.precision
        )
    own, layout = slice(length - 2, length - 1), Layout([Run(path, np.array([length - 1]))], states)
    for name, alone in trial.run({x: array[own] for x, array in rows.items()}, layout).items():
        _equal(alone, batch[name] if name.startswith(POOLS) else batch[name][own])


def check_head(head: Head, call: ir.Node) -> None:
    """Whole rows against their body, and then summaries against those rows."""
    attributes = {name: attribute.value for name, attribute in call.attributes.items()}
    random, count, vocabulary = np.random.default_rng(0), head.tile.rows + 2, head.vocabulary
    hidden = random.standard_normal((count, head.depth), np.float32)
    rows, tensor = np.array([0, count // 2, count - 1]), Tensor(Buffer.of(head.gpu, hidden))
    temperatures, marks = random.choice([0.7, 1], count), random.integers(2, size=vocabulary)
    entries = Entries(
        *(np.arange(count), random.integers(vocabulary, size=count), temperatures),
        *(np.full(count, 5), Extras(True, True, marks.astype(np.float32))),
    )
    last = entries.part(slice(-1, None))._replace(tops=np.ones(1, int), extras=Extras())
    with Staging(head.gpu) as staging:
        logits = head.take(staging, tensor, rows)
        results = [head.summarise(staging, tensor, asked) for asked in (entries, last)]
    staging.wait()
    batch, alone = (result() for result in results)
    ids = np.unique(np.linspace(0, vocabulary - 1, _TRIED_IDS).astype(int))
    weights = [x and x.const_value and array_of(x.const_value)[ids] for x in call.inputs[1:]]
    [expected] = evaluate(capped_product, [hidden[rows], *weights, None][:3], attributes)
    _agree(logits[:, ids], expected, attributes["precision"])
    columns = entries.targets[rows], temperatures[rows], entries.tops[rows]
    right = summarise(logits, Entries(np.arange(len(rows)), *columns, entries.extras))
    for ours, theirs in zip(batch[rows].arrays, right.arrays, strict=True):
        if not np.allclose(ours, theirs, 1e-5 * (ours.dtype == float), 0, equal_nan=True):
            raise Wrong("gives a summary that is not that of its logits")
    first = Summary(*astuple(batch[-1:])[:3], batch.top_ids[-1:, :1], batch.top_logits[-1:, :1])
    for ours, theirs in zip(alone.arrays, first.arrays, strict=True):
        _equal(ours, theirs)


def evaluate(body: Body, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Array]:
    graph, feeds = Graph(), {f"x{at}": x for at, x in enumerate(operands) if x is not None}
    inputs = {
        name: graph.input_of_any_rank(name, data_type(x.dtype.name)) for name, x in feeds.items()
    }
    values = [inputs.get(f"x{at}") for at in range(len(operands))]
    for at, result in enumerate(body(graph, *values, **attributes)):
        graph.output_of_any_rank(result, f"y{at}", ir.DataType.FLOAT)
    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(onnx.load_from_string(graph.to_bytes())).run(None, feeds))


def _name(operator: Operator, place: int, value: ir.Value) -> str:
    """An operand that is computed from the layout is a row of some table, so a position will do."""
    if place in operator.widths:
        return f"rows.{place}"
    if value.const_value is not None:
        return f"weight.{place}"
    return value.name or "" if value.is_graph_input() or value.is_graph_output() else "positions"


def _widened(rows: Rows, *outputs: Any) -> Array:
    data = driver.fetch(outputs[0].data_ptr(), outputs[0].shape(), rows.data.dtype)
    terms = data.reshape(len(data), -1, rows.stride)[..., : rows.width].astype(np.float32)
    scales = driver.fetch(outputs[1].data_ptr(), [len(data), 1], "float32") if rows.scales else 1
    return np.asarray(terms.sum(axis=1) * scales)


def _agree(ours: Array, expected: Array, precision: str) -> None:
    """Where the result is within the precision's range."""
    ours, expected = ours.astype(np.float32), expected.astype(np.float32)
    within = np.abs(expected) < (6e4 if precision == "float16" else 1e38)
    error = np.abs(ours[within] - expected[within]).max(initial=0)
    if not error <= _TOLERANCES[precision] * (largest := np.abs(expected[within]).max(initial=0)):
        raise Wrong(f"differs from numpy by {error:.2g} in {largest:.2g}")


def _equal(alone: Array, in_a_batch: Array) -> None:
    if not np.array_equal(alone.astype(float), in_a_batch.astype(float), equal_nan=True):
        raise Wrong("gives a token other bits alone than in a batch")
