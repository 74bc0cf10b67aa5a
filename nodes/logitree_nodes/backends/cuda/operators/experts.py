"""The launches of MatrixExperts."""

from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.products import product, tiles_of
from logitree_nodes.backends.cuda.program import Count, Grid, Tensor, power_of_two
from logitree_nodes.backends.cuda.rows import Rows, converted, factor_form, move, whole_rows
from logitree_nodes.graphs.operators.matrices import mixed_experts
from logitree_nodes.kernels.cuda import experts

_PAIRS_AT_ONCE, _ROUTED_NUMBERS = 4096, 512  # By one program.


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
        room = pairs.scaled(1, count * height)  # Each expert may leave a tile nearly empty.
        places, shares, owners = self._routed(node, rows.rows, room, height)
        spread = Rows.new(node, room, depth, factor_form(self.precision))
        move(node, rows, spread, pairs, places=places, REPEAT=top)
        wide, results = (Rows.new(node, room, x, self.precision) for x in (inner, depth))
        activation = self.attributes["activation"]
        product(node, spread, widening, wide, activation=activation, gated=True, owners=owners)
        product(node, converted(node, wide, spread.form), down, results, owners=owners)
        (grid, tile), out = whole_rows(rows.rows, depth), Rows.new(node, rows.rows, depth)
        node.launch(
            experts.join,
            grid,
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
        loads, owners = (node.new(rows, 1, "int32") for rows in (Count(count), room))
        shares = node.new(tokens, top)
        sizes = {"EXPERTS": count, "BE": power_of_two(count)}
        at_once = max(_ROUTED_NUMBERS // sizes["BE"], 1)
        node.launch(
            experts.route,
            Grid(tokens, per=at_once),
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
        grid, pairs = Grid(Count(count), warps=8), tokens.scaled(top)
        both = {"choices": choices, "loads": loads, "pairs": pairs, "BP": _PAIRS_AT_ONCE}
        node.launch(experts.count, grid, **both)
        node.launch(experts.group, grid, owners=owners, places=places, BM=height, **both, **sizes)
        return [places, shares, owners]
