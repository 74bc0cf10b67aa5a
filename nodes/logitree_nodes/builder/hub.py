"""Fetches a checkpoint from the Hugging Face Hub."""

import errno
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, is_offline_mode, list_repo_files, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from logitree_nodes.builder.identity import SETTINGS
from logitree_nodes.builder.recipe import Recipe
from logitree_nodes.builder.source import chosen_export, export_names, file_names
from logitree_nodes.graphs.checkpoint import SAFETENSORS, Checkpoint, weight_files
from logitree_nodes.runtime.disk import cannot_write
from logitree_nodes.runtime.node import ModelError

_BY_STATUS = {
    403: "accept its terms on huggingface.co, and set HF_TOKEN to a token that may read it",
    429: "it has had too many requests, so wait a few minutes, or set HF_TOKEN for a higher limit",
    **dict.fromkeys([500, 502, 503, 504], "it is out of service, so try again later"),
}
_OF_THE_DISK = [
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES),
    *(errno.EROFS, errno.ENOTDIR, errno.EEXIST),
]


def download(model: str, recipe: Recipe) -> tuple[Path, Recipe]:
    """`model` is an id, with `@` and a revision if it is not the main branch.

    The recipe comes back naming the weights that were fetched, since the folder may hold others.
    """
    name, _, revision = model.partition("@")

    def fetch(*patterns: str) -> Path:
        with _explained(model):
            wanted = [*SETTINGS, *patterns]
            return Path(snapshot_download(name, revision=revision or None, allow_patterns=wanted))

    folder = fetch()  # Enough to refuse a model before fetching gigabytes.
    names = file_names(folder)
    with suppress(Exception):  # Whatever keeps the Hub out of reach, what is cached may do.
        names = list_repo_files(name, revision=revision or None)
    if not (export := chosen_export(Checkpoint(folder), names, recipe)):
        shards = weight_files(Checkpoint(fetch(*SAFETENSORS)))
        folder = fetch(*(glob.escape(path.name) for path in shards))
        return folder, replace(recipe, weights="safetensors")
    paths = export_names(fetch(glob.escape(export)), export)
    return fetch(*map(glob.escape, paths)), replace(recipe, weights=export)


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise ModelError(f"{model} is neither a folder nor a Hugging Face id") from None
    except GatedRepoError:
        raise ModelError(
            f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from None
    except RevisionNotFoundError:
        raise ModelError(f"{model} names a revision that Hugging Face does not have") from None
    except Exception as error:  # Those of the disk, of HTTP and of Xet have no common base.
        # With nothing cached, the library reports a refusal as the cause of a missing entry.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if advice := _BY_STATUS.get(getattr(response, "status_code", 0)):
            raise ModelError(f"Hugging Face refused {model}: {advice}") from None
        if isinstance(error, LocalEntryNotFoundError):
            why = "HF_HUB_OFFLINE is set" if is_offline_mode() else "check the name and the network"
            raise ModelError(
                f"{model} is not a folder, is not built yet, and cannot be fetched from Hugging "
                f"Face: {why}"
            ) from None
        for number in _OF_THE_DISK:  # By its words, which are all that Xet passes on.
            if os.strerror(number) in str(error):
                elsewhere = "set HF_HUB_CACHE to another folder"
                raise ModelError(cannot_write(constants.HF_HUB_CACHE, number, elsewhere)) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{model} is not a folder, and fetching it from Hugging Face failed: check the name, "
            f"and set HF_TOKEN if the model is private ({cause})"
        ) from None
