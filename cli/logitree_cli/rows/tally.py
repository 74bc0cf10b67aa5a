"""The summary that ends a run. It is stored with the run, so a resumed one counts every row."""

import math
from typing import Any

import msgspec

from logitree import Choice, Perplexity, Score, Stats


class Tally(msgspec.Struct):
    rows: int = 0
    over_ctx: int = 0
    judged: int = 0
    right: int = 0
    tokens: int = 0
    text_bytes: int = 0
    total: float | None = 0.0  # None once it is not finite, which JSON could not store.
    stats: Stats = Stats()
    unused: set[str] = set()

    def add(self, request: Any, result: Any, correct: bool | None) -> None:
        self.rows += 1
        self.unused.update(name for name in request.extra if name != "gold" or correct is None)
        if isinstance(result, Score | Choice) and result.over_ctx:
            self.over_ctx += 1
            return
        if isinstance(result, Score):
            correct = result.argmax == result.continuation_ids
            self.tokens += len(result.continuation_ids)
        elif not isinstance(result, Choice):
            self.tokens += result.token_count
            self.text_bytes += len(request.text.encode()) if isinstance(result, Perplexity) else 0
        if self.total is not None:
            total = self.total + getattr(result, "sum", 0.0)
            self.total = total if math.isfinite(total) else None
        self.judged += correct is not None
        self.right += bool(correct)

    def summary(self, command: str) -> str:
        scored, stats = self.rows - self.over_ctx, self.stats
        loss = math.nan if self.total is None else -self.total
        verb = "generated" if command == "generate" else "scored"
        lines = [f"Rows {verb}: {scored}, in {stats.seconds:.1f} s"]
        if stats.model_fingerprint:
            lines.append(f"Model fingerprint: {stats.model_fingerprint}")
        if self.over_ctx:
            lines.append(f"Rows too long for the model, marked over_ctx: {self.over_ctx}")
        if requested := stats.tokens_requested:
            lines.append(
                f"Tokens computed: {stats.tokens_computed} of {requested} requested, which saved "
                f"{1 - stats.tokens_computed / requested:.0%} of the work"
            )
            count, kind = (self.tokens, verb) if command == "generate" else (requested, "requested")
            lines.append(f"Tokens {kind} a second: {count / stats.seconds:.0f}")
        if self.judged:
            name = "Greedy accuracy" if command == "score" else "Accuracy"
            lines.append(f"{name}: {self.right / self.judged:.4f} ({self.right} of {self.judged})")
        if self.tokens and command != "generate":
            other = f"{_exp(loss / scored):.5g} per row"
            if command == "perplexity":
                other = f"{loss / math.log(2) / self.text_bytes:.4f} bits per byte"
            lines.append(f"Perplexity: {_exp(loss / self.tokens):.3f} per token, {other}")
        if self.unused:
            lines.append(f"Fields copied but not used: {', '.join(map(repr, sorted(self.unused)))}")
        return "\n".join(lines)


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
