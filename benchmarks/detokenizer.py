"""The incremental detokenizer's cost per token, which must not grow with the stream."""

import random
import time

from tokenizers import Tokenizer

from benchmarks.report import HEADER, row
from logitree_nodes import IncrementalDetokenizer
from tests.support import tokenizers


def report() -> None:
    print(f"\n{HEADER}")
    _cost("ByteLevel", tokenizers.byte_level())
    _cost("byte fallback", tokenizers.sentencepiece())
    _cost("WordPiece", tokenizers.wordpiece())


def _cost(name: str, tokenizer: Tokenizer) -> None:
    ids = random.Random(0).choices(range(tokenizer.get_vocab_size()), k=100_000)

    def microseconds(count: int) -> float:
        stream, started = IncrementalDetokenizer(tokenizer), time.perf_counter()
        for token in ids[:count]:
            stream.push([token])
        stream.flush()
        return 1e6 * (time.perf_counter() - started) / count

    costs = [min(microseconds(count) for _ in range(5)) for count in (1000, 10_000, 100_000)]
    result = ", ".join(f"{cost:.1f}" for cost in costs) + " µs"
    flat = costs[-1] < 1.5 * costs[0]
    row(f"A token's cost over 1,000, 10,000 and 100,000 tokens, {name}", result, "flat", flat)
