"""`logitree build --update`: puts language models into a repository that may be in use."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from logitree_cli.repository import folders
from logitree_cli.repository.staging import Staging
from logitree_nodes import ModelError
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.locks import exclusive
from logitree_server.host.choices import check_name, default_name
from logitree_server.host.config import parse_config
from logitree_server.host.names import LOGITS, first_of, language_models, qualified
from logitree_server.host.sources import Folder, latest_version

_LOCK, _ASIDE = ".update.lock", ".update"


def check(repository: Path, names: Collection[str]) -> None:
    """It first finishes an update that was killed."""
    _owners(repository)  # No lock is left in a folder that is no repository.
    with exclusive(repository / _LOCK):
        _prepare(repository, names)


def update(repository: Path, builds: Mapping[str, Path]) -> list[str]:
    """Returns the names that are new or changed."""
    with exclusive(repository / _LOCK):
        before = _prepare(repository, builds)
        with Staging(repository, _aside(repository)) as staging:
            if "" not in builds and not before and (repository / LOGITS).is_dir():
                with staging.draft() as draft:
                    _name_the_first(repository, draft, builds)
            with staging.draft() as draft:
                for name, build in builds.items():
                    _write(repository, draft, name, build)
        return sorted({*builds, *_owners(repository)} - (set(before) - builds.keys()))


def _prepare(repository: Path, names: Collection[str]) -> list[str]:
    """Returns the names that are there."""
    for aside in repository.glob(f"*/{_ASIDE}"):
        Staging(repository, aside).recover()
    owners = _owners(repository)
    if "" in names and (owners or not (repository / LOGITS).is_dir()):
        there = f", where {', '.join(owners)} are there to replace" if owners else ""
        raise ModelError(f"say which model of {repository} this is, as NAME=MODEL{there}")
    for name in set(names) - {"", *owners}:
        check_name(name, (), owners)
        _check_free(repository, name)
    return owners


def _check_free(repository: Path, owner: str) -> None:
    for name in owner, *(qualified(owner, plain) for plain in folders.plain_names()):
        if os.path.lexists(repository / name):
            raise ModelError(
                f"{repository} has a folder named {name}, which stands in the way of a language "
                f"model named {owner}: move it away"
            )


def _aside(repository: Path) -> Path:
    """On its disk, and within a model: Triton takes even a hidden folder at the top for one."""
    names = Folder(repository, {}).names()
    weightless = (name for name in names if name.rpartition(".")[2] == "score_ids")
    return repository / min(weightless, key=len, default=names[0]) / _ASIDE


def _owners(repository: Path) -> list[str]:
    return language_models(Folder(repository, {}).names())


def _first(repository: Path) -> str | None:
    names = (qualified(owner, LOGITS) for owner in _owners(repository))
    return first_of({name: parse_config(repository / name) for name in names})


def _name_the_first(repository: Path, draft: Path, new: Collection[str]) -> None:
    """A lone model has only the plain names, and among several it needs one to be picked by."""
    name = default_name(Card.read(latest_version(repository / LOGITS)).name or "model")
    check_name(name, folders.plain_names(), set(new) - {name})
    _check_free(repository, name)
    folders.write_second_names(draft, repository, name)


def _write(repository: Path, draft: Path, owner: str, build: Path) -> None:
    """A model that is there keeps its configs."""
    if owner and owner not in _owners(repository):
        folders.write_named(draft, owner, build)
        return
    for prefix in {owner, ""} if owner == _first(repository) else {owner}:
        for plain in folders.FILES:
            model = repository / qualified(prefix, plain)
            if model.is_dir() and "model_dir" in parse_config(model).parameters:
                _check_reads_its_own(model)
                old = latest_version(model)
                folders.write_version(draft / model.name / old.name, old, plain, build)


def _check_reads_its_own(model: Path) -> None:
    if (place := parse_config(model).parameters["model_dir"].string_value) != ".":
        raise ModelError(f'{model} reads its build from {place}: set its model_dir to "."')
