"""The launches of Convolution and Recurrence."""

from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.program import Grid, Tensor, power_of_two
from logitree_nodes.backends.cuda.rows import Rows
from logitree_nodes.graphs.operators.recurrence import convolve, recur
from logitree_nodes.kernels.cuda import recurrence


class Convolution(Operator):
    body = staticmethod(convolve)

    @property
    def widths(self) -> dict[int, int]:
        return {0: self._shape(1)[1]}

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        out, tails = Rows.new(node, rows.rows, rows.width), node.pool(self.operands[3])
        (chains, count), span, columns = node.layout("chains"), self.attributes["span"], 64
        node.launch(
            recurrence.convolve,
            Grid(count, times=-(-rows.width // columns)),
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
        (chains, count), columns = node.layout("chains"), 8
        node.launch(
            recurrence.recur,
            Grid(count, times=heads * -(-value // columns), warps=1),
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
