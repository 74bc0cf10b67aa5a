"""All that the engine asks of a model. It knows no graph, device or runtime."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.scoring.summary import Entries, Summary


class Run(NamedTuple):
    """Some tokens of one sequence."""

    path: Ints  # The slot of each position of the sequence.
    positions: Ints  # Ascending.
    shifts: Ints | None = None  # By position: how far each key has moved since it was computed.
    offset: int = 0  # Is added to the positions that a model has learned.


class Backend(Protocol):
    """A model with a pool. A slot holds whatever the model must keep of one token."""

    slot_bytes: int
    head_rows: int  # The most tokens that one `read` takes.

    def allocate(self, slots: int) -> None:
        """All at once, so that a pool that cannot fit fails now, and not amid users' calls."""

    def fill(self, runs: Sequence[Run], ids: Ints) -> None:
        """Compute the runs' slots. Their ancestors must be filled, or be among the runs."""

    def read(self, runs: Sequence[Run], whole: Ints, entries: Entries) -> tuple[Floats, Summary]:
        """Each filled token of the runs is a row. Gives the `whole` rows' logits, and a summary."""
