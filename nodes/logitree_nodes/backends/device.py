"""The processor that a model runs on."""

from dataclasses import dataclass

from logitree_nodes.backends.plan import PLANS, Plan


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    threads: int = 1
    isa: str | None = None  # The instruction set of our kernels, if they are in use.
    swappable: bool = False  # The model may be replaced, and its files written to, while it runs.

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    @property
    def plan(self) -> Plan:
        return PLANS[self.kind]
