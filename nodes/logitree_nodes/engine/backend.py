"""All that the engine asks of a model. It knows no graph, device or runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.scoring.summary import Entries, Summary


class Run(NamedTuple):
    """Some tokens of one sequence."""

    path: Ints  # The slot of each position of the sequence.
    positions: Ints  # Ascending.
    shifts: Ints | None = None  # By position: how far a key has moved, plus the offset, or 0.
    offset: int = 0  # Is added to a position to find its row in a model's tables.


class Reading(NamedTuple):
    """Some filled tokens, each of which is a row of logits, and what is wanted of those rows."""

    slots: Ints
    runs: Callable[[], Sequence[Run]]  # The same tokens, for a back end whose head attends.
    whole: Ints  # The rows that come back whole.
    entries: Entries
    hidden: bool = False  # The whole rows are the head's input, and not its logits.


class ModelInput(NamedTuple):
    """One pass. The ancestors of the runs' tokens are filled, or are in the runs before them."""

    runs: Sequence[Run]  # To be filled. There may be none.
    ids: Ints
    readings: Sequence[Reading]
    states: Mapping[int, int] = {}
    """By slot, the row that has a recurrent model's state after that token, or is to get it. The
    token before each run has one. Row 0 is the state before any token."""


Results = Iterator[tuple[Floats, Summary]]
"""For each reading, its whole rows and its summary. The pass is over once this is exhausted."""


class Backend(Protocol):
    """A model with a pool. A slot holds whatever the model must keep of one token."""

    slot_bytes: int
    state_bytes: int  # 0 unless the model is recurrent.
    head_rows: int  # The most tokens in one reading.
    overlaps: bool  # It computes while Python goes on, so the next pass may be started meanwhile.

    def allocate(self, slots: int, states: int) -> None:
        """All at once, so that a pool that cannot fit fails now, and not amid users' calls."""

    def start(self, model_input: ModelInput) -> Results:
        """Passes run in the order of these calls. Either this or the results may raise."""
