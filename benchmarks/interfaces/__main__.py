"""How fast each interface is if the model takes no time, beside an earlier release in one run.

The servers and the commands are the real ones, with `benchmarks/stand_in.py` as their logits node.
With --model they run that model instead, on whatever device its flags name.
"""

import shlex
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from benchmarks import processor
from benchmarks.arguments import positive
from benchmarks.interfaces.cases import Case, Timing, cases
from benchmarks.interfaces.programs import Program, tiny_model
from benchmarks.interfaces.texts import Texts
from benchmarks.release import Release
from benchmarks.report import verdict
from benchmarks.subject import Subject


def main() -> bool:
    flags = _parse()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file = flags.tokenizer or Subject("cpu", scratch, wide=False).folder / "tokenizer.json"
        model = flags.model or tiny_model(scratch / "model", file)
        releases = [None, *[Release(x, flags.out) for x in [flags.against] if x != "none"]]
        programs = [Program(x, model, flags.flags, stand_in=not flags.model) for x in releases]
        for program in programs:
            stack.callback(program.close)
        texts, met = Texts(file, flags.text), True
        print(f"On {processor.NAME}. The best of {flags.repeats} rounds counts.\n")
        print("| interface | a second | processor µs for each, by process | release | ratio | |")
        print("|---|---|---|---|---|---|")
        for case in cases(texts, flags.files, flags.scale, scratch):
            if any(word in case.name for word in flags.matching):
                met &= _report(case, programs, flags.repeats)
    return met


def _report(case: Case, programs: list[Program], repeats: int) -> bool:
    """Each round has new inputs, which both programs get, one right after the other."""
    rounds = [list(map(case.prepare(), programs)) for _ in range(repeats)]
    ours, *others = (max(own, key=Timing.rate) for own in zip(*rounds, strict=True))
    busy = " + ".join(f"{1e6 * x / ours.count:.3g}" for x in ours.processor_seconds)
    cells, met = [case.name, f"{ours.rate():,.0f} {case.unit}", busy, "", "", ""], True
    for theirs in others:
        met = (ratio := ours.rate() / theirs.rate()) >= case.target
        cells[3:] = f"{theirs.rate():,.0f}", f"{ratio:.2f}x", f"{case.target}x: {verdict(met)}"
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def _parse() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    add = parser.add_argument
    about = "requests for /score/text or /choose, in place of the built-in ones. They are repeated"
    add("files", nargs="*", type=Path, metavar="FILE", help=f"{about} under new salts")
    add("--matching", nargs="+", default=[""], metavar="TEXT", help="only the rows that have one")
    add("--text", type=Path, help="to draw sentences from (default: random words)")
    add("--tokenizer", type=Path, help="a tokenizer.json (default: SmolLM2's)")
    add("--model", type=Path, help="a checkpoint to run, in place of the stand-in")
    add("--flags", type=shlex.split, default=[], help="for it, as in --flags='--device cuda'")
    add("--against", default="de4a107", metavar="COMMIT", help="or none (default: %(default)s)")
    add("--scale", type=positive(float), default=1, help="of each round's inputs")
    add("--repeats", type=positive(int), default=3)
    add("--out", type=Path, default=Path("build/bench"), help="where the release is unpacked")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(not main())
