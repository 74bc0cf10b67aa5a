"""The experts of any family, which a checkpoint stores one by one or all in two tensors."""

from typing import Any

from logitree_nodes.models.checkpoint import Weights
from logitree_nodes.models.decoder import Activation, Experts, Linear, Mlp
from logitree_nodes.models.families.llama import Llama

ALIASES = {"num_local_experts": "num_experts"}
_PARTS = "gate_proj", "up_proj", "down_proj"


def routed(
    family: Llama[Any],
    name: str,
    count: int,
    inner: int,
    *,
    top: int,
    normalised: bool = True,
    parts: tuple[str, str, str] = _PARTS,
) -> Experts:
    """A module that holds a router, called `gate`, and its `experts`."""
    weights, hidden, activation = family.weights, family.hidden, family.config.hidden_act
    return Experts(
        router=Linear.read(weights, f"{name}.gate", hidden, count, bias=False),
        top=top,
        normalised=normalised,
        mlps=read_experts(weights, f"{name}.experts", count, (hidden, inner), activation, parts),
    )


def read_experts(
    weights: Weights,
    name: str,
    count: int,
    sizes: tuple[int, int],
    activation: Activation,
    parts: tuple[str, str, str] = _PARTS,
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
