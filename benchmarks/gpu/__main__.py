"""Tests, errors, speeds and a profile of this machine's GPU, in one Markdown file.

It needs no network, since the weights are random. Llama-3.1-8B's shapes take 36 GB in $TMPDIR.
"""

import shlex
import signal
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.gpu import errors, machine, operators, speed
from benchmarks.gpu.arguments import parse
from benchmarks.gpu.document import Document
from benchmarks.gpu.model import Model


def main(words: list[str]) -> int:
    arguments, started = parse(words, __doc__), time.monotonic()
    document = Document(arguments.out)
    command = shlex.join(["python", "-m", "benchmarks.gpu", *words])
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    document.add("# logitree on a GPU", "", f"`{command}`, on {when}. All weights are random.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-report-")))
        shapes = arguments.shapes if {"errors", "speed", "profile"} & {*arguments.only} else []
        models = [stack.enter_context(closing(Model(x, scratch / x, arguments))) for x in shapes]
        if "machine" in arguments.only:
            machine.describe(document, arguments)
        if "tests" in arguments.only:
            machine.test(document, scratch / "tests", arguments.device)
        for model in models:
            _measure(document, model, models, arguments)
            model.close()
    document.add("", "## Summary", "")
    for model in models:
        steps = ", ".join(f"{seconds:.0f} s to {step}" for step, seconds in model.seconds.items())
        document.add(f"- The shapes of {model.shape.title}: {steps or 'not written'}.")
    outcome = f"These failed: {'; '.join(document.failed)}" if document.failed else "Nothing failed"
    document.add(f"- {outcome}.", f"- The report took {time.monotonic() - started:.0f} s.")
    print(f"\nIt is in {arguments.out}", file=sys.stderr)
    return 1 if document.failed else 0


def _measure(document: Document, model: Model, models: list[Model], arguments: Namespace) -> None:
    if "errors" in arguments.only:
        errors.report(document, model, arguments)
    for other in models:  # Nothing is timed while a build runs.
        other.wait()
    if "speed" in arguments.only:
        speed.report(document, model, arguments)
    if "profile" in arguments.only and model is models[0]:
        operators.report(document, model)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So the servers and files go too.
    sys.exit(main(sys.argv[1:]))
