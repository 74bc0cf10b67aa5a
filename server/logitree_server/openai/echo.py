"""A prompt's own tokens with their log-probabilities, which share prefixes as all scores do."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from logitree import Candidate, Token
from logitree.calls import cut
from logitree.calls.call import column
from logitree.infer import Infer, Tensors
from logitree.offload import offload
from logitree.requests import parse_ids

_SCORES = "logprobs", "argmax", "top_ids", "top_logprobs"


class Echo(NamedTuple):
    tokens: list[Token]  # The first has no log-probability.
    best: Token | None  # The likeliest next token, unless it is banned or may be half a character.


async def echoes(infer: Infer, prompts: Sequence[list[int]], top: int, salt: str) -> list[Echo]:
    """One more id is scored, of no account itself, so that the same pass gives the last row."""
    options, found = {"top_k": max(top, 1), "cache_salt": salt}, list[Echo]()
    requests = [{"prompt_ids": p[:1], "continuation_ids": [*p[1:], 0], **options} for p in prompts]
    for call in cut([parse_ids(request) for request in requests]):
        scores = await infer(call.model, call.inputs(), _SCORES)
        for row in range(len(call.requests)):
            ids = prompts[call.start + row]
            own = {name: array[row, : len(ids)] for name, array in scores.items()}
            texts = await infer("detokenizer", _to_spell(ids, own), ["tokens", "top_tokens"])
            found.append(await offload(own["top_ids"].size, partial(_echo, ids, own, texts, top)))
    return found


def _to_spell(ids: list[int], scores: Tensors) -> Tensors:
    """All the ids, and one that has no text, after no prompt. The first has no alternatives."""
    predicted = np.pad(scores["top_ids"], ((1, 0), (1, 0)), constant_values=-1)
    return {
        "prompt_ids": column([0], np.int64),
        "prompt_lengths": column([0], np.int64),
        "continuation_ids": np.array([[*ids, -1]], np.int64),
        "predicted_ids": predicted[None],
    }


def _echo(ids: list[int], scores: Tensors, spelt: Tensors, top: int) -> Echo:
    columns = scores["top_ids"], spelt["top_tokens"][0, 1:], scores["top_logprobs"]
    *rows, last = (
        [
            Candidate(id=i, token=t.decode(), logprob=p)
            for i, t, p in zip(*row, strict=True)
            if i >= 0
        ]
        for row in zip(*(array.tolist() for array in columns), strict=True)
    )
    *texts, cut_short = (text.decode() for text in spelt["tokens"][0].tolist())
    texts[-1] += cut_short
    fields = zip(ids, texts, [None, *scores["logprobs"].tolist()], [[], *rows], strict=False)
    tokens = [Token(token, text, logprob, False, row[:top]) for token, text, logprob, row in fields]
    best, label = last[0], last[0].token or ""
    if best.id != scores["argmax"][-1] or "\\x" in label or "\ufffd" in "".join(texts):
        return Echo(tokens, None)
    return Echo(tokens, Token(best.id, label, best.logprob, False, last[:top]))
