"""The experts of any family, which a checkpoint stores one by one or all in two tensors."""

from logitree_nodes.graphs.checkpoint import Weights
from logitree_nodes.graphs.decoder import Activation, Linear, Mlp


def read_experts(
    weights: Weights,
    name: str,
    count: int,
    sizes: tuple[int, int],
    activation: Activation,
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> list[Mlp]:
    """The sizes are the hidden one and an expert's inner one."""
    hidden, inner = sizes

    def alone(index: int) -> list[Linear]:
        shapes = zip(parts, (sizes, sizes, (inner, hidden)), strict=True)
        return [Linear.read(weights, f"{name}.{index}.{x}", *own, bias=False) for x, own in shapes]

    def stacked(index: int) -> list[Linear]:
        halves = (
            weights.get(f"{name}.gate_up_proj", count, 2 * inner, hidden, part=(index, half))
            for half in (slice(inner), slice(inner, None))
        )
        down = weights.get(f"{name}.down_proj", count, hidden, inner, part=(index,))
        return [Linear(weight.transposed()) for weight in (*halves, down)]

    each = map(stacked if f"{name}.gate_up_proj" in weights else alone, range(count))
    return [Mlp(activation=activation, gate=gate, up=up, down=down) for gate, up, down in each]
