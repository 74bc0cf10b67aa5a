"""`logitree eval`: the harness's own command, which loads no plug-ins, with our model in it."""

import sys
from typing import Any

from logitree_cli.options import EvalOptions
from logitree_nodes import ModelError
from logitree_server.host import launch
from logitree_server.host.in_process import InProcess


def run(options: EvalOptions) -> None:
    try:
        from lm_eval.__main__ import cli_evaluate

        from logitree.lm_eval import LogitreeLM
    except ModuleNotFoundError as error:
        raise ModelError(f"{error}: run `pip install '.[lm-eval]'` in logitree's folder") from None

    def load(pretrained: str, **settings: Any) -> InProcess:
        flags = {name: settings.pop(name, None) for name in launch.OPTIONS}
        if settings:
            raise ModelError(
                f"{min(settings)} is not a model argument of logitree: leave it out, or pass it "
                "in --gen_kwargs if it concerns generation"
            )
        return InProcess(launch.load(flags, str(pretrained)))

    LogitreeLM.load = load
    sys.argv = ["logitree eval", *options.words]
    cli_evaluate()
