"""Puts launches in the place of a graph's calls."""

from functools import cache

import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass

from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.nodes import DOMAIN, Node
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.program import Count, Tensor
from logitree_nodes.backends.cuda.rows import Rows, converted
from logitree_nodes.backends.cuda.runner import Lowered


class Rewriter:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._input = model, cache(self._new_input)
        self._buffers: list[Buffer] = []
        self._rows: dict[Value, Rows] = {}  # What kernels have written.

    def replace(self, operator: Operator, form: str) -> list[Rows | Tensor]:
        """Calls must come in the graph's order. The first result is in that form."""
        node, call, first = Node(operator.gpu, self._input), operator.call, operator.operands[0]
        rows = self._rows.get(first) or Rows(Tensor(first), Count(), operator.widths[0])
        rows = converted(node, rows._replace(rows=Count(of=first)), operator.takes)
        results = operator.write(node, rows, form)
        self._model.graph.insert_after(call, launches := node.finished())
        launches.name = f"{operator.title}; {call.name}"  # A profile has it.
        for old, result in zip(call.outputs, results, strict=True):
            new = (result.data if isinstance(result, Rows) else result).at
            assert isinstance(new, Value)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name = old.name
            if isinstance(result, Rows):
                self._rows[new] = result
            else:
                new.shape = old.shape
        self._model.graph.remove(call, safe=True)
        self._buffers += node.buffers
        return results

    def finished(self) -> Lowered:
        model, graph = self._model, self._model.graph
        RemoveUnusedNodesPass()(model)
        RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
        graph.opset_imports[DOMAIN] = 1
        for unused in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(unused)
        return Lowered(ir.to_proto(model).SerializeToString(), self._buffers)

    def _new_input(self, name: str) -> Value:
        value = Value(name=name, type=ir.TensorType(ir.DataType.INT32))
        self._model.graph.inputs.append(value)
        return value
