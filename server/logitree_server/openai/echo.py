"""A prompt's own tokens with their log-probabilities, which share prefixes as all scores do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitree import Candidate, Token, scoring
from logitree.calls.call import column
from logitree.infer import Infer
from logitree.requests import parse_ids
from logitree.results import Score


class Echo(NamedTuple):
    tokens: list[Token]  # The first has no log-probability.
    best: Token | None  # The likeliest next token, unless it is banned or may be half a character.


async def echoes(infer: Infer, prompts: Sequence[list[int]], top: int, salt: str) -> list[Echo]:
    """One more id is scored, of no account itself, so that the same pass gives the last row."""
    options = {"top_k": max(top, 1), "cache_salt": salt}
    requests = [{"prompt_ids": p[:1], "continuation_ids": [*p[1:], 0], **options} for p in prompts]
    scores = await scoring.score(infer, requests, parse_ids)
    return [await _spelt(infer, *pair, top) for pair in zip(prompts, scores, strict=True)]


async def _spelt(infer: Infer, ids: list[int], score: Score, top: int) -> Echo:
    rows = [list[Candidate](), *(score.top_logprobs or ())]
    predicted = np.full((1, len(rows), 1 + len(rows[-1])), -1, np.int64)
    predicted[0, 1:, 1:] = [[candidate.id for candidate in row] for row in rows[1:]]
    inputs = {
        "prompt_ids": column([0], np.int64),
        "prompt_lengths": column([0], np.int64),
        "continuation_ids": np.array([[*ids, -1]], np.int64),  # An id that is lacking has no text.
        "predicted_ids": predicted,
    }
    outputs = await infer("detokenizer", inputs, ["tokens", "top_tokens"])
    named = [
        [
            Candidate(id=c.id, token=text.decode(), logprob=c.logprob)
            for c, text in zip(row, texts, strict=False)
        ]
        for row, texts in zip(rows, outputs["top_tokens"][0], strict=True)
    ]
    texts = [text.decode() for text in outputs["tokens"][0]]
    texts[-2] += texts[-1]  # The end of a character that the prompt cuts short.
    fields = zip(ids, texts, [None, *(score.logprobs or ())], named, strict=False)
    tokens = [Token(token, text, logprob, False, row[:top]) for token, text, logprob, row in fields]
    best, label = named[-1][0], named[-1][0].token or ""
    has_broken_text = "\\x" in label or "\ufffd" in "".join(texts)
    is_plain = [best.id] == (score.argmax or [])[-1:] and not has_broken_text
    return Echo(
        tokens, Token(best.id, label, best.logprob, False, named[-1][:top]) if is_plain else None
    )
