"""`logitree build`"""

import shlex
from collections.abc import Mapping
from os.path import realpath
from pathlib import Path

from logitree_cli.options import BuildOptions
from logitree_cli.repository import folders, updating
from logitree_cli.terminal import say
from logitree_nodes import ModelError
from logitree_nodes.builds.store import all_or_nothing
from logitree_nodes.runtime.disk import try_writing, writing
from logitree_server.host import launch


def run(options: BuildOptions) -> None:
    out = options.out
    models = launch.named(options.models)
    if options.update:
        return _update(options, models, out)
    with writing(out, "pick another --out"):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            also = ", or pass --update" if any(out.glob("*/config.pbtxt")) else ""
            raise ModelError(f"{out} exists, and is not an empty folder: pick another --out{also}")
        try_writing(target := Path(realpath(out)))
        (first, build), *others = _builds(options, models).items()
        with all_or_nothing(target) as draft:
            folders.write_plain(draft, build)
            if first:
                folders.write_second_names(draft, draft, first)
            for name, build in others:
                folders.write_named(draft, name, build)
    return say(f"Serve it with: logitree serve --model-repository {shlex.quote(str(out))}")


def _update(options: BuildOptions, models: Mapping[str, str], out: Path) -> None:
    with writing(out, "pick another --out"):
        updating.check(out, models)
        try_writing(out / "logits")
        changed = updating.update(out, _builds(options, models))
    names = ", ".join(name or "logits" for name in changed)
    say(f"A server with --model-control explicit takes this up when you load: {names}")


def _builds(options: BuildOptions, models: Mapping[str, str]) -> dict[str, Path]:
    return {name: launch.built(options.model_options, model) for name, model in models.items()}
