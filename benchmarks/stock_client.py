"""lm-evaluation-harness's own `local-completions` client against us, and against its `hf`."""

import random

from benchmarks.report import HEADER, row
from benchmarks.subject import Subject
from benchmarks.worker import run_peer


def report(subject: Subject, url: str) -> None:
    """The few-shot workload as texts, so that the client's calls to /tokenize count too."""
    draw, tokenizer = random.Random(0), subject.tokenizer
    texts = (tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size()))
    words = [text for text in texts if text.startswith(" ") and text[1:].isalpha()]
    prefix, options = "".join(draw.choices(words, k=530)), draw.sample(words, 4)
    questions = [prefix + "".join(draw.choices(words, k=draw.randint(50, 110))) for _ in range(64)]
    pairs = [(question, option) for question in questions for option in options]
    found = run_peer(
        "clients", model=str(subject.folder), device=subject.device, url=url, pairs=pairs
    )
    print(f"\n{HEADER}")
    for size in "1", "32":
        ratio = found["hf"] / found[size]
        result = f"{found[size]:.1f} against {found['hf']:.1f} s, {ratio:.1f}x"
        row(f"local-completions with batch_size={size}, against hf", result, "5x", ratio >= 5)
    error = found["largest_difference"]
    row("The largest difference between their scores", f"{error:.0e}", "1e-3", error < 1e-3)
