"""Gives each operator of a stored graph the fastest body that agrees with numpy on the device."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from logitree_nodes.graphs.graph import Body, Graph, function
from logitree_nodes.graphs.paged.attention import attention
from logitree_nodes.graphs.paged.gate import gate, silu_gate
from logitree_nodes.graphs.paged.norm import add_norm
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.graphs.paged.product import product, wide_product
from logitree_nodes.runtime.arrays import Array

_log = logging.getLogger(__name__)

OPERATORS = {x.name: x for x in (attention, add_norm, gate, silu_gate, product, wide_product)}
_ROUNDINGS = 4  # How far a result may be off, in roundings of the largest one.

Judge = Callable[["Trial", Body], str | None]
"""Tells what is wrong with a body, if anything."""


class Trial:
    """One operator as a model calls it."""

    def __init__(
        self, operator: Operator, given: list[bool], attributes: dict[str, Any], page_tokens: int
    ) -> None:
        self.operator, self.attributes = operator, operator.on_trial(**attributes)
        samples = operator.samples(np.random.default_rng(0), page=page_tokens, **self.attributes)
        self._operands = [x if wanted else None for x, wanted in zip(samples, given, strict=True)]

    def graph(self, body: Body) -> tuple[bytes, dict[str, Array]]:
        """With its inputs. Floats travel as float32, but for pools, which start as zeros."""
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
        for at, result in enumerate(body(graph, *values, **self.attributes)):
            if at in self.operator.in_place and (pool := values[at]):
                graph.output_like(pool, result, f"pool.{at}.out")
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
            if not (error := np.abs(ours - right).max() / np.abs(right).max()) <= _ROUNDINGS * step:
                return f"differs from numpy by {error:.1%}"
        return None


def lower(path: Path, judge: Judge, page_tokens: int) -> tuple[bytes, set[str]]:
    """The graph, whose weights stay in their file, and the operators that are fused throughout."""
    model, standard = ir.load(path), set()
    calls = {node.op_identifier(): node for node in model.graph if node.op_type in OPERATORS}
    for key, node in calls.items():
        given = [value is not None for value in node.inputs]
        given += [False] * (len(model.functions[key].inputs) - len(given))
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if body := _best(Trial(OPERATORS[node.op_type], given, attributes, page_tokens), judge):
            model.functions[key] = lowered = function(key, body, given, attributes)
            model.opset_imports.update(lowered.opset_imports)
        else:
            standard.add(node.op_type)
    return bytes(ir.to_proto(model).SerializeToString()), OPERATORS.keys() - standard


def _best(trial: Trial, judge: Judge) -> Body | None:
    faults, name = list[str](), trial.operator.name
    for title, body in trial.operator.fused.items():
        if not (fault := judge(trial, body)):
            if faults:
                _log.info("%s runs as %s, since %s", name, title, " and ".join(faults))
            return body
        faults.append(f"{title} {fault}")
    _log.warning("%s runs as its slower standard body, since %s", name, " and ".join(faults))
    return None
