"""`logitree build --update`: puts language models into a repository that may be in use.

All is written aside and then moved into place, so no file that a server has open is changed.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from logitree_cli import folders
from logitree_nodes import ModelError
from logitree_nodes.builder.store import sync_files
from logitree_nodes.runtime.card import Card
from logitree_server.host.choices import check_name, default_name
from logitree_server.host.config import parse_config
from logitree_server.host.names import LOGITS, first_of, language_models, qualified
from logitree_server.host.sources import Folder, latest_version

_LOCK = ".update.lock"


def check(repository: Path, names: Collection[str]) -> None:
    owners = _owners(repository)
    if "" in names and (owners or not (repository / LOGITS).is_dir()):
        there = f", where {', '.join(owners)} are there to replace" if owners else ""
        raise ModelError(f"say which model of {repository} this is, as NAME=MODEL{there}")
    for name in set(names) - {"", *owners}:
        check_name(name, (), owners)
        if (repository / name).exists():
            raise ModelError(f"{repository} has a folder named {name}: give another NAME")


def update(repository: Path, builds: Mapping[str, Path]) -> list[str]:
    """Returns the names that are new or changed."""
    with FileLock(repository / _LOCK):
        check(repository, builds)
        before = _owners(repository)
        shutil.rmtree(aside := _aside(repository), ignore_errors=True)  # Of a killed update.
        try:
            if "" not in builds:
                _name_the_first(repository, aside / "first", builds)
            moves = [x for name in builds for x in _write(repository, aside, name, builds[name])]
            sync_files(aside)
            _move(moves, aside)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        return sorted({*builds, *_owners(repository)} - (set(before) - builds.keys()))


def _aside(repository: Path) -> Path:
    """On its disk, and within a model: Triton takes even a hidden folder at the top for one."""
    names = Folder(repository, {}).names()
    weightless = (name for name in names if name.rpartition(".")[2] == "score_ids")
    return repository / min(weightless, key=len, default=names[0]) / ".update"


def _owners(repository: Path) -> list[str]:
    return language_models(Folder(repository, {}).names())


def _first(repository: Path) -> str | None:
    names = (qualified(owner, LOGITS) for owner in _owners(repository))
    return first_of({name: parse_config(repository / name) for name in names})


def _name_the_first(repository: Path, draft: Path, new: Collection[str]) -> None:
    """A lone model has only the plain names, and among several it needs one to be picked by."""
    if _owners(repository) or not (repository / LOGITS).is_dir():
        return
    name = default_name(Card.read(latest_version(repository / LOGITS)).name or "model")
    check_name(name, folders.plain_names(), set(new) - {name})
    folders.write_second_names(draft, repository, name)
    sync_files(draft)
    _move([(path, repository / path.name) for path in draft.iterdir()], draft)


def _write(repository: Path, aside: Path, owner: str, build: Path) -> Iterator[tuple[Path, Path]]:
    """Each new folder, with its place. A model that is there keeps its configs."""
    draft = aside / f"new-{owner}"
    if owner and owner not in _owners(repository):
        folders.write_named(draft, owner, build)
        yield from ((path, repository / path.name) for path in draft.iterdir())
        return
    for prefix in {owner, ""} if owner == _first(repository) else {owner}:
        for plain in folders.FILES:
            model = repository / qualified(prefix, plain)
            if model.is_dir() and "model_dir" in parse_config(model).parameters:
                _check_reads_its_own(model)
                folders.write_version(
                    draft / model.name, old := latest_version(model), plain, build
                )
                yield draft / model.name, old


def _check_reads_its_own(model: Path) -> None:
    if (place := parse_config(model).parameters["model_dir"].string_value) != ".":
        raise ModelError(f'{model} reads its build from {place}: set its model_dir to "."')


def _move(moves: Collection[tuple[Path, Path]], aside: Path) -> None:
    """If one fails, those before it are undone."""
    with ExitStack() as undo:
        for number, (new, place) in enumerate(moves):
            if os.path.lexists(place):
                undo.callback(place.rename(aside / f"old-{number}").rename, place)
            undo.callback(new.rename(place).rename, new)
        undo.pop_all()
