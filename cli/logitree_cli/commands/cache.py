"""`logitree cache`"""

import math
from collections.abc import Sequence

from logitree_cli.options import CacheOptions
from logitree_cli.terminal import say, shown
from logitree_nodes.builds.shelf import Stored, remove, stored_builds
from logitree_nodes.runtime.disk import cache_root, reading, writing


def run(options: CacheOptions) -> None:
    with reading(root := cache_root()):
        builds = stored_builds()
    if options.action == "list":
        _show(builds, f"Builds in {root}")
        return
    limit = math.inf if options.days is None else options.days
    unwanted = [own for own in builds if own.is_orphan or own.days >= limit]
    with writing(root, "prune as the user who owns it"):
        removed = [own for own in unwanted if remove(own.home)]
    _show(removed, f"Builds removed from {root}")
    if busy := len(unwanted) - len(removed):
        say(f"Builds that stay, since a process is using or building them: {busy}")


def _show(builds: Sequence[Stored], title: str) -> None:
    names = [f"{own.home.parent.name}/{own.home.name}" for own in builds]
    width = max(map(len, names), default=0)
    if builds:
        print(f"{'build':<{width}}  {'MB':>9}  days unused  source")
    for name, own in zip(names, builds, strict=True):
        source = f"{own.source or '-'}{' (gone or unfinished)' * own.is_orphan}"
        print(shown(f"{name:<{width}}  {own.size / 1e6:9,.1f}  {own.days:11.1f}  {source}"))
    print(shown(f"{title}: {len(builds)}, of {sum(own.size for own in builds) / 1e6:,.1f} MB"))
