"""Parses the command line, once, into typed options."""

import argparse
import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from logitree.embedded import ModelOptions
from logitree_cli import options
from logitree_cli.commands.flags import jobs, models
from logitree_cli.jobs.commands import COMMANDS
from logitree_cli.options import CompareOptions, JobOptions, Options
from logitree_cli.terminal import say, shown
from logitree_server.settings import Limits

_MODEL_OPTIONS = [name for name in ModelOptions.__annotations__ if name != "model_repository"]


def parse(argv: Sequence[str] | None) -> Options:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["eval"]:
        return options.EvalOptions(words=argv[1:])
    found = vars((parser := _parser()).parse_args(argv))
    parsed = _typed(given := {name: x for name, x in found.items() if x is not None})
    if isinstance(parsed, JobOptions):
        _check_host(parsed, parser)
    is_unused = not given.keys() & {"output", "summary"}
    if isinstance(parsed, JobOptions | CompareOptions) and parsed.overwrite and is_unused:
        say("--overwrite is ignored, since there is no --output")
    if given.get("threads", 0) > (cores := os.cpu_count() or math.inf):
        say(f"--threads is above the {cores} processors that there are, which slows the model")
    return parsed


def _typed(given: dict[str, Any]) -> Options:
    """A flag goes to the option of its name, or into one of three groups."""
    kind: type[Options] = given["kind"]
    fields = command.known if (command := COMMANDS.get(given["command"])) else ()
    groups = {
        "fields": {name: x for name, x in given.items() if name in fields},
        "model_options": {name: given[name] for name in _MODEL_OPTIONS if name in given},
        "limits": Limits(**_among(given, Limits)),
    }
    return kind(**_among(given | groups, kind))


def _among(given: dict[str, Any], kind: type[Options | Limits]) -> dict[str, Any]:
    return {x.name: given[x.name] for x in dataclasses.fields(kind) if x.name in given}


def _check_host(job: JobOptions, parser: argparse.ArgumentParser) -> None:
    if job.url is not None:
        for name in job.model_options:
            parser.error(f"{_flag(name)} needs --model, and no --url: a server has its own")
    elif job.model is None:
        parser.error("one of the arguments --model --url is required")
    else:
        for name in "api_key", "ca_cert", "timeout":
            if getattr(job, name) is not None:
                say(f"{_flag(name)} is ignored, since it is for --url")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(shown(message))


class _Last(argparse.Action):
    """A flag with one value. It may be repeated, so that a script can override its own."""

    _given = False

    def __call__(self, _: Any, found: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self._given and getattr(found, self.dest) != value:
            used = "" if self.dest == "api_key" else f": {value}"
            say(f"{flag} is given more than once, and only the last is used{used}")
        self._given = True
        setattr(found, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="logitree", description="How likely is a text under a language model?")
    parser.add_argument("--version", action="version", version=f"logitree {version('logitree')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, kind: type[Options], about: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        own.set_defaults(kind=kind)
        own.register("action", None, _Last)
        return own

    models.add_serve(command("serve", options.ServeOptions, "serve models over gRPC and HTTP"))
    about = "serve all of logitree's routes in front of Triton"
    models.add_gateway(command("gateway", options.GatewayOptions, about))
    about = "write a compose file and a proxy for a list of GPUs"
    models.add_compose(command("compose", options.ComposeOptions, about))
    about = "write a model repository for logitree or Triton"
    models.add_build(command("build", options.BuildOptions, about))
    about = "say whether a model is supported, and what it takes"
    models.add_inspect(command("inspect", options.InspectOptions, about))
    models.add_cache(command("cache", options.CacheOptions, "list or prune the stored builds"))
    for name, own in COMMANDS.items():
        jobs.add_job(command(name, JobOptions, own.about), name)
    about = "compare the results of several runs for the same rows"
    jobs.add_compare(command("compare", CompareOptions, about))
    about = "run lm-evaluation-harness, with --model logitree among its models"
    command("eval", options.EvalOptions, about)
    return parser
