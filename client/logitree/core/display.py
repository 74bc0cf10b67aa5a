"""A score as HTML: its tokens, the redder the less likely. Every text is escaped here."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

_MOST_RESULTS, _MOST_TOKENS = 20, 2000  # A notebook stores all that it shows.
_REDDEST = 12.0  # In nats.
_MOST_CANDIDATES = 5
# The background is translucent, and the text has the page's colour, so dark themes work.
_TOKEN = '<span title="{}" style="background:rgba(230,70,40,{:.2f});border-radius:2px">{}</span>'
# The classes keep MathJax from reading what stands between two dollar signs.
_BOX = '<div class="tex2jax_ignore mathjax_ignore" style="margin:.5em 0">{}</div>'
_TEXT = '<pre style="white-space:pre-wrap;margin:0;line-height:1.6">{}</pre>'
_NOTE = '<div style="opacity:.7;font-size:.85em">{}</div>'


def coloured(result: Any) -> str | None:
    """None unless it has a log-probability for each token."""
    if not getattr(result, "logprobs", None):
        return None
    count, pieces, start = len(result.logprobs), [], 0
    for turn in getattr(result, "turns", None) or [None]:
        end = count if turn is None else start + turn.token_count
        if places := range(start, min(end, _MOST_TOKENS)):
            if turn is not None:
                pieces.append(_NOTE.format(f"message {turn.message}: sum {turn.sum:.3f}"))
            pieces.append(_TEXT.format("".join(_token(result, at) for at in places)))
        start = end
    note = f"sum {result.sum:.3f} over {count} token{'s' * (count != 1)}"
    note += f", of which the first {_MOST_TOKENS} are shown" * (count > _MOST_TOKENS)
    return _BOX.format("".join(pieces) + _NOTE.format(note))


def all_coloured(results: Sequence[Any]) -> str | None:
    shown = [coloured(result) for result in results[:_MOST_RESULTS]]
    if not any(shown):
        return None
    boxes = [
        _NOTE.format(f"result {result.i}") + (own or _BOX.format(_escaped(repr(result)[:200])))
        for result, own in zip(results, shown, strict=False)
    ]
    rest = len(results) - len(shown)
    return "".join(boxes) + _NOTE.format(f"and {rest} more") * bool(rest)


def _token(result: Any, at: int) -> str:
    logprob, token = result.logprobs[at], result.continuation_ids[at]
    lines = [f"id {token}: logprob {logprob:.3f}, p {math.exp(min(logprob, 0)):.3g}"]
    for other in result.top_logprobs[at][:_MOST_CANDIDATES] if result.top_logprobs else ():
        lines.append(f"{other.id if other.token is None else other.token!r}: {other.logprob:.3f}")
    strength = abs(logprob) / _REDDEST if abs(logprob) < _REDDEST else 1  # NaN too.
    text = result.tokens[at].replace("\n", "↵\n") if result.tokens else f"{token} "
    return _TOKEN.format(_escaped("\n".join(lines)), 0.8 * strength, _escaped(text))


def _escaped(text: str) -> str:
    """A line break is an entity too, since a blank line would end the HTML in a Markdown export."""
    return escape(text).replace("\n", "&#10;")
