"""The launches of Norm, Store and MatrixProduct."""

from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.products import most_few_rows, product
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.rows import TWO_TERMS, Rows, factor_form, move
from logitree_nodes.graphs.operators.matrices import activated_product
from logitree_nodes.graphs.operators.norm import normalise_heads
from logitree_nodes.graphs.operators.store import scatter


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
