"""`candidate_ids`: further ids to read at each scored position. -1 is padding."""

import numpy as np

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.runtime.turns import Steps, full
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import EXTRAS
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import check_cells, column, naming_request


def read_candidates(inputs: Tensors, pairs: PaddedPairs, vocabulary: int) -> Steps[Ints | None]:
    """[B, C, count], in the places of the continuation's ids."""
    if (given := inputs.get("candidate_ids")) is None or not given.size:
        return None
    if (count := given.shape[2]) > rules.MAX_TOP_K:
        raise InputError(f"candidate_ids has {count} at a position: {rules.MAX_TOP_K} is the most")
    check_cells("candidate_ids", *pairs.shape, len(EXTRAS) + count)
    placed = yield from full((*pairs.shape, count), -1, np.int64)
    lengths, in_place = pairs.lengths("continuation"), column(inputs, "keep_places", 0, len(given))
    for row in np.flatnonzero((given != -1).any(axis=(1, 2)) & ~pairs.is_empty).tolist():
        scored, own = np.flatnonzero(pairs.masks.of(row, lengths[row])), given[row]
        own = own[scored[scored < len(own)]] if in_place[row] else own
        listed = np.flatnonzero((own != -1).any(axis=1))
        with naming_request(row):
            if not np.array_equal(listed, np.arange(len(scored))):
                raise InputError(
                    f"candidate_ids must have ids for each of the {len(scored)} scored positions "
                    f"and no other, but has them for {len(listed)}"
                )
            if (outside := (own < -1) | (own >= vocabulary)).any():
                raise InputError(f"candidate_ids has {own[outside][0]}, outside [0, {vocabulary})")
        placed[row, scored] = own[: len(scored)]
        yield
    return placed
