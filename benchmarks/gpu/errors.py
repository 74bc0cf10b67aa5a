"""Each precision's log-probabilities against those of transformers in float32."""

from argparse import Namespace

import numpy as np

from benchmarks.gpu import calls
from benchmarks.gpu.document import CheckError, Document
from benchmarks.gpu.machine import peer_versions
from benchmarks.gpu.model import Model
from benchmarks.report import verdict

_ITEMS = 2  # Of each copy of each workload.
_FLOAT32_BOUND = 1e-4
_SLACK = 1.5  # 16 bits may err this many times as much as they do in transformers.


def report(document: Document, model: Model, arguments: Namespace) -> None:
    with document.section(f"Errors, in the shapes of {model.shape.title}"):
        if peer_versions(arguments.peer_python)["transformers"]:
            _compare(document, model)
        else:
            document.add("", f"Not run: {arguments.peer_python} has no transformers.")


def _compare(document: Document, model: Model) -> None:
    pairs = [pair for own in calls.built_in(model.shape, _ITEMS).values() for pair in own]
    answers = model.peer("batched", ["float32", "bfloat16"], {"all": pairs}, rounds=0)
    exact, rounded = (np.array(answer["all"]["logprobs"]) for answer in answers)
    document.add(
        "",
        f"The error of a token's log-probability, over {len(exact):,} tokens of all the "
        "workloads, against transformers in float32 with TF32 off. Those have a mean of "
        f"{exact.mean():.1f} and a spread of {exact.std():.1f}. A trained model errs differently.",
    )
    document.table("", "mean", "largest", "bound on the mean", "")
    theirs = np.abs(rounded - exact)
    document.row("transformers bfloat16", f"{theirs.mean():.1e}", f"{theirs.max():.1e}", "", "")
    for precision in reversed(model.precisions):  # The first one's server stays, to be timed.
        with document.attempt(f"errors in {precision}, {model.shape.title}"):
            ours = np.abs(calls.send(model.address(precision), pairs).logprobs[0] - exact)
            bound = _FLOAT32_BOUND if precision == "float32" else _SLACK * theirs.mean()
            figures = (f"{figure:.1e}" for figure in (ours.mean(), ours.max(), bound))
            document.row(f"logitree {precision}", *figures, verdict(met := ours.mean() <= bound))
            if not met:
                nulls = np.isnan(ours).sum()
                raise CheckError(f"{model.server_log()}\npast the bound, with {nulls} null scores")
