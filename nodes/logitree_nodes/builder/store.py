"""The cache of built models."""

import errno
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from logitree_nodes.builder.recipe import Recipe
from logitree_nodes.runtime.card import FORMAT_VERSION, TOKENIZER_FILE
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

# An ONNX file's weights may have any name, so it is the files that cannot matter that are listed.
_BESIDE_A_MODEL = re.compile(
    r"\..*|.*\.(csv|tsv|jsonl|log|md|out|py|txt)|(?!.*(config|token|index)).*\.json"
)


def built_model(model: str, recipe: Recipe = Recipe()) -> Path:  # noqa: B008  It is frozen.
    """The folder of a model's build, made if need be.

    `model` is a folder, an ONNX file or a Hugging Face id. An id is fetched once: later starts need
    no network, and their scores do not move when the Hub's copy does. A folder is built again when
    its files change.
    """
    source, recipe = _local_source(model, recipe)
    name = os.fsencode(source.name if source else model).decode(errors="replace")
    label = re.sub(r"[^\w.-]+", "--", name)[:80]
    key = _digest((source or model, recipe.precision, recipe.weights, recipe.context))
    home = _cache_root() / f"v{FORMAT_VERSION}{'-gpu' * recipe.for_gpu}" / f"{label}-{key}"
    target = home / (_fingerprint(source, recipe) if source else "hub")
    if target.exists():
        return target
    # These take a second to import, which a start from the cache need not wait for.
    from logitree_nodes.builder.build import build
    from logitree_nodes.builder.hub import download

    with room_in(_cache_root(), "set LOGITREE_CACHE to a folder on a larger disk"):
        home.parent.mkdir(parents=True, exist_ok=True)
        with _lock(home.with_name(f"{home.name}.lock")):
            if not target.exists():
                try:
                    checkpoint, recipe = (source, recipe) if source else download(model, recipe)
                except ModelError as error:
                    builds = _cache_root().glob(f"v[1-{FORMAT_VERSION - 1}]/{home.name}/hub")
                    if not (older := max(builds, default=None)):
                        raise
                    _log.warning("Using the build of an older logitree, since %s", error)
                    return older
                shutil.rmtree(home, ignore_errors=True)  # Outdated builds, and interrupted ones.
                with all_or_nothing(target) as folder:
                    build(checkpoint, folder, recipe, name)
    return target


def _local_source(model: str, recipe: Recipe) -> tuple[Path | None, Recipe]:
    path = Path(model).expanduser()
    if path.suffix == ".onnx" and not path.exists():
        raise ModelError(f"{model} is missing")
    if not path.is_file():
        return path.resolve() if path.is_dir() else None, recipe
    if path.suffix != ".onnx":
        raise ModelError(
            f"{model} is a file: MODEL is a folder, an .onnx file or a Hugging Face id"
        )
    if recipe.weights not in ("auto", "onnx"):
        raise ModelError(f"{model} already names the weights: leave out --weights")
    path = path.parent.resolve() / path.name  # In the Hub's cache, the file itself is a link.
    in_subfolder = path.parent.name == "onnx" and not path.with_name(TOKENIZER_FILE).exists()
    folder = path.parent.parent if in_subfolder else path.parent
    return folder, replace(recipe, weights=str(path.relative_to(folder)))


@contextmanager
def room_in(folder: Path, advice: str) -> Iterator[None]:
    """Turns a full disk into a message that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ModelError(
            f"cannot write to {folder} ({error.strerror}): free some space, or {advice}"
        ) from None


@contextmanager
def all_or_nothing(target: Path) -> Iterator[Path]:
    """A folder to write into, which becomes `target` only once it is whole and on disk."""
    draft = target.with_name(f".{target.name}.partial-{os.getpid()}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _lock(path: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        _log.info("Waiting for another process that is building this model")
        return FileLock(path).acquire()


def _cache_root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LOGITREE_CACHE") or shared / "logitree").absolute()


def _fingerprint(folder: Path, recipe: Recipe) -> str:
    """Of the files that a build may read, and not of results that a user keeps beside them."""
    folders = {folder, folder / "onnx", (folder / recipe.weights).parent}
    paths = sorted(path for at in folders for path in at.glob("*") if path.is_file())
    paths = [path for path in paths if not _BESIDE_A_MODEL.fullmatch(path.name)]
    return _digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths])


def _digest(value: object) -> str:
    return hashlib.sha256(os.fsencode(str(value))).hexdigest()[:12]
