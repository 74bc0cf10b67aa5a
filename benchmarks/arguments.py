"""The benchmark's command line."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.contenders import PEERS
from benchmarks.workloads import BUILT_IN

_USUAL = ["speed", "memory", "generation"]
_SECTIONS = [*_USUAL, "detokenizer", "serving", "spans", "harness", "build", "growth", "fairness"]
_SECTIONS += ["shapes"]
_TARGETS_RELEASE = "0e082e7"
_SAMPLE = 2048


def parse(description: str | None) -> argparse.Namespace:
    parser = _parser(description)
    arguments = parser.parse_args()
    on_cpu = arguments.device == "cpu"
    possible = list(PEERS) if on_cpu else ["lm-eval"]
    if set(arguments.peers or ()) - {*possible, "none"}:
        parser.error("lm-eval is the only peer on a GPU")
    arguments.peers = [name for name in possible if name in (arguments.peers or possible)]
    arguments.only = arguments.only or (["speed"] if arguments.files else _USUAL)
    arguments.precisions = arguments.precisions or (["float32", "int16"] if on_cpu else ["float32"])
    arguments.sample = arguments.sample or (_SAMPLE if on_cpu else None)
    return arguments


def _parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make bench", description=description)
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="in place of the built-in workloads: JSON Lines of requests, or a .txt file. "
        "Name files before the options",
    )
    add("--rows", type=positive(int), help="use only a file's first rows, or windows of text")
    add("--only", **some_of(_SECTIONS, "the first three, or speed for files"))
    add("--workloads", **some_of(BUILT_IN, "all"), default=BUILT_IN)
    add("--scale", type=positive(float), default=1, help="use this share of their items")
    add("--wide", action="store_true", help="measure a random model with a hidden size of 2,048")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add(
        "--precisions",
        nargs="+",
        metavar="NAME",
        help="logitree's own (default: float32 and int16 on a CPU, and float32 on a GPU). "
        "The sections serving, spans, harness, growth and fairness use only the first",
    )
    add(
        "--against",
        default=_TARGETS_RELEASE,
        metavar="COMMIT",
        help="the release to compare with, or none (default: %(default)s, as the targets do)",
    )
    add("--peers", **some_of([*PEERS, "none"], "all"))
    add(
        "--sample",
        type=positive(int),
        metavar="TOKENS",
        help=f"time a peer on the items that make this many tokens for it, and scale up "
        f"(default: {_SAMPLE} on a CPU, and all on a GPU)",
    )
    add("--repeats", type=positive(int), default=2, help="rounds: the best counts (default: 2)")
    add(
        "--matching",
        default="",
        metavar="TEXT",
        help="of growth, shapes and fairness, only the rows whose names have this text",
    )
    add(
        "--watch",
        type=positive(float),
        default=10,
        metavar="SECONDS",
        help="how long fairness lets each large call run (default: %(default)s)",
    )
    add("--out", type=Path, default=Path("build/bench"), help="for results and converted models")
    return parser


def some_of(names: list[str], default: str) -> dict[str, object]:
    spelled = {name.lower(): name for name in names}
    return {
        "nargs": "+",
        "type": lambda text: spelled.get(text.lower(), text),
        "choices": names,
        "metavar": "NAME",
        "help": f"some of %(choices)s (default: {default})",
    }


def positive(kind: type[int | float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
        return value

    return number
