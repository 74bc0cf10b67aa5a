"""What the lowering and the checks ask of an operator that has kernels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, cast

import onnx_ir as ir

from logitree_nodes.backends.cuda.gpu import Gpu
from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.rows import Rows
from logitree_nodes.backends.cuda.weights import Weights
from logitree_nodes.graphs.graph import Body
from logitree_nodes.runtime.arrays import Array


class Operator(ABC):
    """One call in a graph. Its first operand is rows, and so is its first result, or a pool."""

    body: ClassVar[Body]

    def __init__(self, call: ir.Node, operand_count: int, gpu: Gpu, weights: Weights) -> None:
        self.call, self._operand_count, self.gpu, self.weights = call, operand_count, gpu, weights
        self.attributes = {name: attribute.value for name, attribute in call.attributes.items()}
        self.precision: str = self.attributes.get("precision", "float32")

    @property
    def operands(self) -> list[Any]:
        """Each is a value, or None."""
        return [*self.call.inputs, *[None] * (self._operand_count - len(self.call.inputs))]

    @property
    def takes(self) -> str:
        """The form of its rows."""
        return "float32"

    @property
    @abstractmethod
    def widths(self) -> dict[int, int]:
        """Of the operands that have a row for each token, by their place."""

    @abstractmethod
    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        """Its results, the first in that form. A bare tensor is a pool."""

    def gives(self, form: str) -> bool:
        """Whether it can, beside float32."""
        return False

    @cached_property
    def variant(self) -> object:
        """Calls that agree in this, and in their result's form, have the same kernels."""
        weights = [
            x and x.const_value and (x.const_value.dtype, x.const_value.shape)
            for x in self.operands
        ]
        given = [x is not None for x in self.operands]
        return repr((self.call.op_type, self.attributes, self.widths, given, weights))

    @property
    def group(self) -> object:
        """Calls of one group keep their kernels, or give them up, together."""
        return self.variant

    @property
    def title(self) -> str:
        return f"{self.call.op_type} on rows of {self.widths[0]:,}"

    @property
    def tried_tokens(self) -> int:
        """Enough for a check to meet every tile."""
        return 9

    def on_trial(self) -> tuple[dict[str, Any], dict[int, Array]]:
        """Attributes and weights that a check takes instead, which change no kernel's code."""
        return {}, {}

    def to_pool(self, place: int, array: Array) -> Array:
        """From the standard body's layout of that operand to the kernels'."""
        return array

    def from_pool(self, place: int, array: Array) -> Array:
        return array

    def _shape(self, place: int) -> Sequence[int]:
        operand = self.operands[place]
        return cast(Sequence[int], (operand.const_value or operand).shape)
