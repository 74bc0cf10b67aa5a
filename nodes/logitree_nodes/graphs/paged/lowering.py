"""Gives each operator of a stored graph the fastest body that agrees with numpy on the device."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from logitree_nodes.graphs.graph import Body, Graph, function
from logitree_nodes.graphs.paged.attention import attention
from logitree_nodes.graphs.paged.delta_rule import delta_rule
from logitree_nodes.graphs.paged.experts import experts
from logitree_nodes.graphs.paged.gate import gate, silu_gate
from logitree_nodes.graphs.paged.norm import add_norm
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.graphs.paged.product import product
from logitree_nodes.runtime.arrays import Array

_log = logging.getLogger(__name__)

OPERATORS = {
    x.name: x for x in (attention, delta_rule, experts, add_norm, gate, silu_gate, product)
}
_ROUNDINGS = 4  # How far a result may be off, in roundings of the largest one.

Judge = Callable[["Trial", Body], str | None]
"""Tells what is wrong with a body, if anything."""


class Trial:
    """One operator as a model calls it."""

    def __init__(
        self, operator: Operator, given: list[bool], attributes: dict[str, Any], **case: int
    ) -> None:
        self.operator, self.attributes = operator, operator.on_trial(**attributes)
        random = np.random.default_rng(0)
        samples = operator.samples(random, **case, **self.attributes)
        self._operands = [x if wanted else None for x, wanted in zip(samples, given, strict=True)]

    def graph(self, body: Body) -> tuple[bytes, dict[str, Array]]:
        """With its inputs. Floats travel as float32, but for pools, which have one value."""
        graph, inputs, values = Graph(), {}, list[ir.Value | None]()
        for at, array in enumerate(self._operands):
            if array is None:
                values.append(None)
                continue
            dtype, in_place = ir.DataType.from_numpy(array.dtype), at in self.operator.in_place
            name = f"pool.{at}" if in_place else f"operand.{at}"
            sent = ir.DataType.FLOAT if dtype.is_floating_point() and not in_place else dtype
            inputs[name], value = array.astype(sent.numpy()), graph.input(name, sent, *array.shape)
            values.append(value if sent == dtype else graph.cast(value, dtype))
        results = body(graph, *values, **self.attributes)
        for at in self.operator.in_place:
            if pool := values[at]:  # An operator that only reads its pools does not give them back.
                graph.update(pool, results[at] if at < len(results) else graph.op("Identity", pool))
        for at, result in enumerate(results):
            wide = graph.cast(result, ir.DataType.FLOAT)
            graph.output_of_any_rank(wide, f"result.{at}", ir.DataType.FLOAT)
        return graph.to_bytes(), inputs

    def fault(self, results: list[Array]) -> str | None:
        """Of what the graph gave."""
        wide = [x if x is None or x.dtype.kind == "i" else x.astype(float) for x in self._operands]
        expected = self.operator.reference(*wide, **self.attributes)
        step = float(ir.DataType(self.attributes["dtype"]).eps)
        for ours, right in zip(results, expected, strict=True):
            if ours.shape != right.shape:
                return f"gives the shape {ours.shape} for {right.shape}"
            known = ~np.isnan(right)
            error = np.abs(ours - right)[known].max() / np.abs(right[known]).max()
            if not error <= _ROUNDINGS * step:
                return f"differs from numpy by {error:.1%}"
        return None


def lower(path: Path, judge: Judge, page_tokens: int) -> tuple[bytes, set[str]]:
    """The graph, whose weights stay in their file, and the operators that are fused throughout."""
    model, standard, second_best = ir.load(path), dict[str, str](), dict[str, str]()
    nodes = model.graph.all_nodes()
    calls = {node.op_identifier(): node for node in nodes if node.op_type in OPERATORS}
    for key, node in calls.items():
        given = [value is not None for value in node.inputs]
        given += [False] * (len(model.functions[key].inputs) - len(given))
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        operator = OPERATORS[node.op_type]
        trials = [Trial(operator, given, attributes, page=page_tokens, **x) for x in operator.cases]
        title, faults = _best(trials, judge)
        if title is None:
            standard[operator.name] = faults
            continue
        model.functions[key] = lowered = function(key, operator.fused[title], given, attributes)
        model.opset_imports.update(lowered.opset_imports)
        if faults:
            second_best[operator.name] = f"{title}, since {faults}"
    for name, choice in second_best.items():
        _log.info("%s runs as %s", name, choice)
    for name, faults in standard.items():
        _log.warning("%s runs as its slower standard body, since %s", name, faults)
    return bytes(ir.to_proto(model).SerializeToString()), OPERATORS.keys() - standard.keys()


def _best(trials: list[Trial], judge: Judge) -> tuple[str | None, str]:
    """The title of the first fused body that is right, and what is wrong with those before it."""
    faults = list[str]()
    for title, body in trials[0].operator.fused.items():
        if not (fault := next(filter(None, (judge(trial, body) for trial in trials)), None)):
            return title, " and ".join(faults)
        faults.append(f"{title} {fault}")
    return None, " and ".join(faults)
