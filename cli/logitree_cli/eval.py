"""`logitree eval`: the harness's own command, which loads no plug-ins, with our model in it."""

import sys
from argparse import Namespace
from typing import Any

from logitree_cli import hosting
from logitree_nodes import ModelError
from logitree_server.host.in_process import InProcess


def run(arguments: Namespace) -> None:
    try:
        from lm_eval.__main__ import cli_evaluate

        from logitree.lm_eval import LogitreeLM
    except ModuleNotFoundError as error:
        raise ModelError(f"{error}: run `pip install '.[lm-eval]'` in logitree's folder") from None

    def load(pretrained: str, **settings: Any) -> InProcess:
        flags = Namespace(**{name: settings.pop(name, None) for name in hosting.FLAGS})
        if settings:
            raise ModelError(
                f"{min(settings)} is not a model argument of logitree: leave it out, or pass it "
                "in --gen_kwargs if it concerns generation"
            )
        return InProcess(hosting.load(flags, str(pretrained)))

    LogitreeLM.load = load
    sys.argv = ["logitree eval", *arguments.rest]
    cli_evaluate()
