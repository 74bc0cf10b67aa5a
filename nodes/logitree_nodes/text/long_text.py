"""Encodes a text piece by piece, since the tokenizer takes a hundred times a text's size."""

from bisect import bisect_left
from collections.abc import Iterator

from tokenizers import Tokenizer


def ids_in_pieces(
    tokenizer: Tokenizer, text: str, size: int = 1 << 18, margin: int = 1 << 12
) -> Iterator[list[int]]:
    """Each piece is encoded with a margin of its neighbours, and cut where a token starts."""
    start = 0
    while True:
        left, right = max(start - margin, 0), start + size + margin
        encoding = tokenizer.encode_batch([text[left:right]])[0]
        starts = [left + at for at, _ in encoding.offsets]
        first, last = bisect_left(starts, start), bisect_left(starts, start + size)
        if left and starts[first : first + 1] != [start]:
            margin *= 4  # It does not cut where the last piece did, as within one endless word.
        elif right >= len(text):
            yield encoding.ids[first:]
            return
        elif last == len(starts):
            size *= 2
        else:
            yield encoding.ids[first:last]
            start = starts[last]
