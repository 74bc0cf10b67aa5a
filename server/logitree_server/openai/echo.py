"""A prompt's own tokens with their log-probabilities, which share prefixes as all scores do."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitree.core.call import to_column
from logitree.core.generation import Token
from logitree.core.host import Infer, Tensors
from logitree.core.offload import offload, while_awaited
from logitree.core.results import alternatives
from logitree.core.routes import cut
from logitree.core.routes.score import IdsRequest
from logitree_server.openai.messages import PromptLogprobs, RankedLogprob

_SCORES = "logprobs", "argmax", "top_ids", "top_logprobs"


class Echo(NamedTuple):
    tokens: list[Token]  # The first has no log-probability.
    best: Token | None  # The likeliest next token, unless it is banned or may be half a character.
    ranks: list[int]  # If they were asked for: of each token but the first.


async def echoes(
    infer: Infer,
    prompts: Sequence[list[int]],
    top: int,
    salt: str,
    *,
    ranks: bool,
    temperature: float,
) -> list[Echo]:
    """One more id is scored, of no account itself, so that the same pass gives the last row.

    A harness sends prompts that are nearly alike, so each takes its start from the one before.
    """
    options, found = {"top_k": max(top, 1), "cache_salt": salt, "ranks": ranks}, list[Echo]()
    options["temperature"] = temperature
    starts = [_shared(before, ids) for before, ids in pairwise([[], *prompts])]
    requests = [
        {"prompt_ids": ids[: start or 1], "continuation_ids": [*ids[start or 1 :], 0], **options}
        for ids, start in zip(prompts, starts, strict=True)
    ]
    for call in cut([IdsRequest.parse(request) for request in requests]):
        scores = await infer(call.model, call.inputs(), [*_SCORES, *["token_ranks"] * ranks])
        for row in range(len(call.requests)):
            ids, start = prompts[call.start + row], starts[call.start + row]
            known = _start_of(found[-1], start) if start else None
            own = {name: x[row, : len(ids) + 1 - (start or 1)] for name, x in scores.items()}
            texts = await infer("detokenizer", _to_spell(ids, own), ["tokens", "top_tokens"])
            work = partial(_echo, ids, known, own, texts, top)
            found.append(await offload(own["top_ids"].size, work))
    return found


def _shared(before: list[int], ids: list[int]) -> int:
    """Neither's last token counts, since its text has what is left of an unfinished character."""
    length = max(min(len(before), len(ids)) - 1, 0)
    return next((at for at in range(length) if before[at] != ids[at]), length)


def _start_of(echo: Echo, length: int) -> Echo:
    return Echo(echo.tokens[:length], None, echo.ranks[: length - 1])


def _to_spell(ids: list[int], scores: Tensors) -> Tensors:
    """All the ids, and one that has no text, after no prompt. Only the scored have alternatives.

    Each id is its own first alternative, which gives its label.
    """
    unscored = len(ids) + 1 - len(scores["top_ids"])
    predicted = np.pad(scores["top_ids"], ((unscored, 0), (2, 0)), constant_values=-1)
    predicted[unscored:-1, 1] = ids[unscored:]
    return {
        "prompt_ids": to_column([0], np.int64),
        "prompt_lengths": to_column([0], np.int64),
        "continuation_ids": np.array([[*ids, -1]], np.int64),
        "predicted_ids": predicted[None],
    }


def _echo(ids: list[int], known: Echo | None, scores: Tensors, spelt: Tensors, top: int) -> Echo:
    *texts, cut_short = map(bytes.decode, spelt["tokens"][0].tolist())
    texts[-1] += cut_short
    known = known or Echo([Token(ids[0], texts[0], None, False, [])], None, [])
    start = len(known.tokens)
    others = spelt["top_tokens"][0, start:, 1:]
    *rows, last = alternatives(scores["top_ids"], scores["top_logprobs"], others)
    logprobs, labels = scores["logprobs"][:-1].tolist(), spelt["top_tokens"][0, start:-1, 0]
    fields = zip(ids[start:], texts[start:], logprobs, rows, labels, strict=True)
    own = [Token(i, t, p, False, row[:top], x.decode()) for i, t, p, row, x in fields]
    tokens = known.tokens + own
    ranks = known.ranks + scores["token_ranks"][:-1].tolist() if "token_ranks" in scores else []
    best, label = last[0], last[0].token or ""
    if best.id != scores["argmax"][-1] or "\\x" in label or "\ufffd" in "".join(texts):
        return Echo(tokens, None, ranks)
    return Echo(tokens, Token(best.id, label, best.logprob, False, last[:top], label), ranks)


def prompt_logprobs(echo: Echo, top: int) -> PromptLogprobs:
    """As vLLM's: by id, each token and then the likeliest others at its place."""
    found: PromptLogprobs = [None]
    for token, rank in while_awaited(zip(echo.tokens[1:], echo.ranks, strict=True)):
        entries = {token.id: RankedLogprob(token.logprob, rank, token.text)}
        for place, other in enumerate((token.top_logprobs or [])[:top], 1):
            entries.setdefault(other.id, RankedLogprob(other.logprob, place, other.token))
        found.append(entries)
    return found
