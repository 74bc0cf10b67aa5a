"""Loads a model into the embedded host, as a command's flags say."""

from argparse import Namespace
from pathlib import Path

from logitree_nodes.builder.recipe import Recipe
from logitree_server.host import launch
from logitree_server.host.repository import Repository

FLAGS, WIRING = launch.OPTIONS, launch.WIRING


def recipe_for(arguments: Namespace, model: str) -> Recipe:
    return launch.recipe_for(vars(arguments), model)


def built(arguments: Namespace, model: str, device: str) -> Path:
    return launch.built(vars(arguments), model, device)


def load(arguments: Namespace, model: str | None, folder: Path | None = None) -> Repository:
    return launch.load(vars(arguments), model, folder)
