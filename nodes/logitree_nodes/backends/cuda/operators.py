"""The launches that do each operator's work. `attention.py` and `head.py` have two more."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, cast

import onnx_ir as ir

from logitree_nodes.backends.cuda.gpu import Gpu
from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.program import Count, Grid, Tensor, power_of_two
from logitree_nodes.backends.cuda.rows import (
    TWO_TERMS,
    Rows,
    converted,
    factor_form,
    most_few_rows,
    move,
    product,
    tiles_of,
    whole_rows,
)
from logitree_nodes.backends.cuda.weights import Weights
from logitree_nodes.graphs.graph import Body
from logitree_nodes.graphs.operators.matrices import activated_product, mixed_experts
from logitree_nodes.graphs.operators.norm import normalise_heads
from logitree_nodes.graphs.operators.recurrence import convolve, recur
from logitree_nodes.graphs.operators.store import scatter
from logitree_nodes.kernels.cuda import experts, recurrence
from logitree_nodes.runtime.arrays import Array

_PAIRS_AT_ONCE = 4096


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
        weights = [x and x.const_value and (x.const_value.dtype, x.const_value.shape) for x in self.operands]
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


class Norm(Operator):
    body = staticmethod(normalise_heads)

    @property
    def widths(self) -> dict[int, int]:
        return {0: self._shape(1)[0]}

    def gives(self, form: str) -> bool:
        return True

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        gain, bias = map(self.weights.tensor, self.operands[1:])
        out = Rows.new(node, rows.rows, rows.width, form)
        return [move(node, rows, out, gain=gain, bias=bias, EPSILON=self.attributes["epsilon"])]


class Store(Operator):
    body = staticmethod(scatter)

    @property
    def widths(self) -> dict[int, int]:
        return {0: self._shape(1)[1]}

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        _, pool, slots = self.operands
        target = rows._replace(data=node.pool(pool))
        return [move(node, rows, target, places=Tensor(slots, "int64")).data]


class MatrixProduct(Operator):
    body = staticmethod(activated_product)

    @property
    def takes(self) -> str:
        return factor_form(self.precision)

    @property
    def widths(self) -> dict[int, int]:
        return {0: self._shape(1)[1]} | ({3: self._width} if self.operands[3] else {})

    @property
    def tried_tokens(self) -> int:
        return most_few_rows(self.gpu, self._matrix) + 9

    def gives(self, form: str) -> bool:
        return form != TWO_TERMS and not self.operands[3]

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        *_, bias, residual = self.operands
        if residual:
            out = Rows(node.updated(residual, self._width), rows.rows, self._width)
        else:
            out = Rows.new(node, rows.rows, self._width, form)
        steps = {name: self.attributes[name] for name in ("activation", "gated")}
        steps |= {"bias": self.weights.tensor(bias), "adds": bool(residual)}
        return [product(node, rows, self._matrix, out, **steps)]

    @property
    def _matrix(self) -> Rows:
        return self.weights.matrix(self.operands[1], self.precision)

    @property
    def _width(self) -> int:
        return self._shape(1)[0] >> int(self.attributes["gated"])


class MatrixExperts(Operator):
    body = staticmethod(mixed_experts)

    @property
    def widths(self) -> dict[int, int]:
        depth = self.attributes["depth"]
        return {0: depth, 1: self.attributes["count"]} | ({5: depth} if self.operands[5] else {})

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        _, _, *stacks, _, residual = self.operands
        count, top, depth, inner = (self.attributes[x] for x in ("count", "top", "depth", "inner"))
        widening, down = (self.weights.matrix(stack, self.precision) for stack in stacks)
        height, pairs = tiles_of(self.gpu, widening)[0].rows, rows.rows.scaled(top)
        if height != tiles_of(self.gpu, down)[0].rows:
            raise ValueError("its two matrices are stored in different types")
        room = pairs.scaled(1, count * height)  # Each expert may leave a tile nearly empty.
        places, shares, owners = self._routed(node, rows.rows, room, height)
        spread = Rows.new(node, room, depth, factor_form(self.precision))
        move(node, rows, spread, pairs, places=places, REPEAT=top)
        wide, results = (Rows.new(node, room, x, self.precision) for x in (inner, depth))
        activation = self.attributes["activation"]
        product(node, spread, widening, wide, activation=activation, gated=True, owners=owners)
        product(node, converted(node, wide, spread.form), down, results, owners=owners)
        (warps, tile), out = whole_rows(depth), Rows.new(node, rows.rows, depth)
        node.launch(
            *(experts.join, Grid(rows.rows, per=tile["BM"]), warps),
            results=results.data,
            places=places,
            shares=shares,
            residual=residual and Tensor(residual),
            out=out.data,
            tokens=rows.rows,
            width=depth,
            stride=results.stride,
            TOP=top,
            **tile,
        )
        return [out]

    def _routed(self, node: Node, tokens: Count, room: Count, height: int) -> list[Tensor]:
        """Each pair's row and share, and each tile's expert."""
        count, top = self.attributes["count"], self.attributes["top"]
        choices, places = (node.new(tokens, top, "int32") for _ in range(2))
        shares, loads, owners = (
            node.new(tokens, top),
            *(node.new(x, 1, "int32") for x in (Count(count), room)),
        )
        sizes = {"EXPERTS": count, "BE": power_of_two(count)}
        at_once = max(512 // sizes["BE"], 1)
        node.launch(
            *(experts.route, Grid(tokens, per=at_once), 4),
            logits=Tensor(self.operands[1]),
            factors=self.weights.tensor(self.operands[4]),
            choices=choices,
            shares=shares,
            tokens=tokens,
            TOP=top,
            NORMALISED=self.attributes["normalised"],
            BM=at_once,
            **sizes,
        )
        both = {
            "choices": choices,
            "loads": loads,
            "pairs": tokens.scaled(top),
            "BP": _PAIRS_AT_ONCE,
        }
        node.launch(experts.count, each := Grid(Count(count)), 8, **both)
        node.launch(
            experts.group, each, 8, owners=owners, places=places, BM=height, **both, **sizes
        )
        return [places, shares, owners]


class Convolution(Operator):
    body = staticmethod(convolve)

    @property
    def widths(self) -> dict[int, int]:
        return {0: self._shape(1)[1]}

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        out, tails = Rows.new(node, rows.rows, rows.width), node.pool(self.operands[3])
        (chains, count), span, columns = node.layout("chains"), self.attributes["span"], 64
        node.launch(
            *(recurrence.convolve, Grid(count, times=-(-rows.width // columns)), 4),
            x=rows.data,
            taps=self.weights.tensor(self.operands[1]),
            chains=chains,
            segments=node.layout("chained")[0],
            tails=tails,
            out=out.data,
            WIDTH=rows.width,
            SPAN=span,
            BM=max(power_of_two(span), 32),
            BN=columns,
        )
        return [out, tails]


class Recurrence(Operator):
    body = staticmethod(recur)

    @property
    def widths(self) -> dict[int, int]:
        own = self.attributes
        width = 2 * own["key_heads"] * own["key_size"] + own["heads"] * own["value_size"]
        return {0: width, 1: own["heads"], 2: own["heads"]}

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        _, decays, rates, speeds, biases, _, pool = self.operands
        heads, key, value = (self.attributes[x] for x in ("heads", "key_size", "value_size"))
        out, states = Rows.new(node, rows.rows, heads * value), node.pool(pool)
        (chains, count), columns = node.layout("chains"), 16
        node.launch(
            *(recurrence.recur, Grid(count, times=heads * -(-value // columns)), 1),
            x=rows.data,
            decays=Tensor(decays),
            rates=Tensor(rates),
            speeds=self.weights.tensor(speeds),
            biases=self.weights.tensor(biases),
            chains=chains,
            segments=node.layout("chained")[0],
            states=states,
            out=out.data,
            KEY_HEADS=self.attributes["key_heads"],
            HEADS=heads,
            KEY=key,
            VALUE=value,
            BK=power_of_two(key),
            BV=columns,
        )
        return [out, states]
