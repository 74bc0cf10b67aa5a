"""What is known of an operator that a device may have a fused form of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from onnx_ir import Value

from logitree_nodes.graphs.graph import Body, Graph, Operand
from logitree_nodes.runtime.arrays import Array


class Operator(NamedTuple):
    """Each function here takes the operator's attributes, among which `dtype` is the model's."""

    name: str
    standard: Body
    fused: Mapping[str, Body]  # The fastest first, each by the name that the log gives it.
    samples: Callable[..., list[Array]]  # From a random generator: operands to try a body on.
    reference: Callable[..., list[Array]]  # From such operands, as doubles: the results.
    in_place: tuple[int, ...] = ()  # Operands whose updates are the results of the same index.
    cases: tuple[dict[str, int], ...] = ({},)  # Further arguments of `samples`, for each trial.
    on_trial: Callable[..., dict[str, Any]] = dict  # Attributes that the samples are enough for.

    def __call__(self, graph: Graph, *operands: Operand, **attributes: Any) -> list[Value]:
        return graph.call(self.name, self.standard, *operands, **attributes)
