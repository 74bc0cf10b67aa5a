"""Words: which tokens make one, and which ids start one."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.text.names import Names
from logitree_nodes.text.scored import Scored

_STEP_TOKENS = 2048


class Words(NamedTuple):
    texts: list[bytes]
    starts: list[int]  # In characters of the scored text, after the overlap.
    ends: list[int]
    numbers: list[int]  # The word of each scored token.


NO_WORDS = Words([], [], [], [])


def find_words(scored: Scored, marker_ids: Container[int]) -> Steps[Words]:
    """White space parts them, unless one token reaches across it. A marker is a word by itself.

    A token with only white space, or only the start of a character, goes with the next one.
    """
    text, start, joint = scored.text[len(scored.overlap) :], 0, -1
    found, turn_ends = Words([], [], [], []), {*scored.turns[1].cumsum().tolist(), len(scored.ends)}
    ends: Ints = np.maximum(scored.ends - len(scored.overlap), 0)
    for count, (token, end) in enumerate(zip(scored.ids.tolist(), ends.tolist(), strict=True), 1):
        if core := (piece := text[start:end]).strip():
            first = end - len(piece.lstrip())
            if first != joint or token in marker_ids:
                found.starts.append(first)
                found.ends.append(first)
            found.ends[-1] = first + len(core)
            joint = -1 if token in marker_ids else found.ends[-1]
        if core or count in turn_ends:
            found.numbers.extend([len(found.starts) - 1] * (count - len(found.numbers)))
        start, joint = end, -1 if count in turn_ends else joint
        if not count % _STEP_TOKENS:
            yield
    found.texts.extend(text[a:b].encode() for a, b in zip(found.starts, found.ends, strict=True))
    return found


def word_starts(tokenizer: Tokenizer) -> bytes:
    """As the card has them."""
    space = "Ġ" if "ByteLevel" in Names(tokenizer).decoders else "▁"
    ids = [token for name, token in tokenizer.get_vocab().items() if name.startswith(space)]
    added = tokenizer.get_added_tokens_decoder().items()
    ids += [token for token, entry in added if ids and entry.lstrip]
    flags = np.zeros(max(ids, default=-1) + 1, bool)
    flags[ids] = True
    return np.packbits(flags).tobytes()
