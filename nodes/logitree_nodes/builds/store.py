"""The cache of built models."""

import errno
import hashlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from logitree_nodes.builds.gguf_files import is_gguf, pick_gguf
from logitree_nodes.builds.identity import Identity
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.shelf import Note, beside, mark_used, note_of
from logitree_nodes.runtime import digests, locks
from logitree_nodes.runtime.card import CARD_FILE, FORMAT_VERSION, TOKENIZER_FILE
from logitree_nodes.runtime.disk import cache_root, reading, writing
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

_ELSEWHERE = "set LOGITREE_CACHE to another folder"


def built_model(model: str, recipe: Recipe = Recipe()) -> Path:  # noqa: B008  It is frozen.
    """The folder of a model's build, made if it is missing or damaged.

    `model` is a folder, an ONNX or GGUF file, or a Hugging Face id. An id is fetched once: later
    starts need no network, and their scores do not move when the Hub's copy does. A folder is built
    again when its files change, be it a LoRA's or its base's.
    """
    source, recipe = located(model, recipe)
    own = Path(recipe.weights).stem if is_gguf(recipe.weights) else Path(source).name
    name = os.fsencode(own if isinstance(source, Path) else model).decode(errors="replace")
    label = re.sub(r"[^\w.-]+", "--", name).encode()[:80].decode(errors="ignore")
    given = filter(None, [recipe.base, recipe.chat_template])
    key = _digest((source, recipe.precision, recipe.weights, recipe.context, *given))
    home = cache_root() / f"v{FORMAT_VERSION}{'-gpu' * recipe.for_gpu}" / f"{label}-{key}"
    with writing(home.parent, _ELSEWHERE):
        identity = None
        if isinstance(source, Path) or recipe.local_base:
            source, recipe, identity = _remembered(source, recipe, home)
        target = home / (identity.fingerprint if identity else "hub")
        if target.exists() and not _damage(target):
            mark_used(home)
            return target
        home.parent.mkdir(parents=True, exist_ok=True)
        with _lock(beside(home, "lock")):
            if target.exists():
                if not (damage := _damage(target)):
                    return target
                _log.warning("Building the model again, since %s", damage)
            if not isinstance(source, Path):
                try:
                    source, recipe = _fetched(source, recipe)
                except ModelError as error:
                    return _older(home, recipe, error)
            _build(source, target, recipe, name, identity or _identify(source, recipe))
    return target


def located(model: str, recipe: Recipe) -> tuple[Path | str, Recipe]:
    """A folder or an id, and a recipe that has the base of a LoRA in a folder."""
    with reading(model):
        source, recipe = _local_source(model, recipe)
        if recipe.base is not None:
            recipe = replace(recipe, base=_given_base(str(recipe.base)))
        if not source and ":" in model:
            model, _, quant = model.rpartition(":")
            recipe = _with_weights(recipe, f"{model}:{quant}", f":{quant}")
        if source and not recipe.base:
            recipe = replace(recipe, weights=_local_gguf(source, recipe) or recipe.weights)
        is_lora = (
            source and not is_gguf(recipe.weights) and (source / "adapter_config.json").exists()
        )
        if source and (recipe.base or is_lora):
            from logitree_nodes.builds.origin import Origin

            recipe = replace(recipe, base=Origin(source).base(recipe))
    return source or model, recipe


def _local_gguf(folder: Path, recipe: Recipe) -> str | None:
    if is_gguf(recipe.weights):
        found = Path(folder, recipe.weights).parent.glob("*.gguf")
        return pick_gguf([str(x.relative_to(folder)) for x in found], recipe.weights)
    if not any(folder.glob("*.gguf")):
        return None
    from logitree_nodes.builds.origin import file_names  # These take a second to import.
    from logitree_nodes.builds.source import chosen_gguf

    return chosen_gguf(file_names(folder), recipe)


def _given_base(name: str) -> str:
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path's raises for an unknown user.
    if name and path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith(("/", ".", "~")):
        raise ModelError(f"--base must be a folder or a Hugging Face id, not {name!r}")
    return name


def _fetched(source: Path | str, recipe: Recipe) -> tuple[Path, Recipe]:
    if isinstance(source, Path) and not recipe.base:
        return source, recipe
    from logitree_nodes.builds.plan import download  # It takes a second to import.

    with reading(source):
        return download(source, recipe)


def _build(source: Path, target: Path, recipe: Recipe, name: str, identity: Identity) -> None:
    from logitree_nodes.builds.build import build  # A start from the cache need not wait for it.

    shutil.rmtree(target.parent, ignore_errors=True)  # Outdated, damaged and interrupted builds.
    with all_or_nothing(target) as folder:
        try:
            build(source, folder, recipe, name, identity.fingerprint)
        except MemoryError:
            raise ModelError(
                f"memory ran out while building {source}: free some, or use a larger machine"
            ) from None
        finally:  # A change is also the cause of whatever else went wrong.
            holds = identity.holds(source, recipe.local_base)
            if not holds and _identify(source, recipe).fingerprint != identity.fingerprint:
                raise ModelError(f"{source} changed while it was built: wait until it is written")


def _identify(source: Path, recipe: Recipe) -> Identity:
    from logitree_nodes.builds.source import identity_of

    return identity_of(source, recipe)


def _remembered(source: Path | str, recipe: Recipe, home: Path) -> tuple[Path, Recipe, Identity]:
    """Files are read, and the Hub is asked, only if they may have changed since their build."""
    if note := note_of(home):
        folder, known = Path(os.fsdecode(note.folder)), note.identity
        then = replace(recipe, base=os.fsdecode(note.base) or None)
        with suppress(OSError, UnicodeError):
            if (home / known.fingerprint).exists() and known.holds(folder, then.local_base):
                return folder, then, known
    folder, recipe = _fetched(source, recipe)
    identity = _identify(folder, recipe)
    note = Note(identity, os.fsencode(folder), os.fsencode(recipe.base or ""))
    with suppress(OSError, UnicodeError):  # A cache that is read-only still serves.
        home.parent.mkdir(parents=True, exist_ok=True)
        beside(home, "source").write_bytes(msgspec.json.encode(note))
    return folder, recipe, identity


def _damage(build: Path) -> str | None:
    try:
        if CARD_FILE not in digests.read(build):
            return f"{build / digests.DIGESTS_FILE} is missing or damaged"
        digests.check(build, "*")
    except ModelError as error:
        return error.cause if isinstance(error, digests.DamageError) else str(error)
    return None


def _older(home: Path, recipe: Recipe, obstacle: ModelError) -> Path:
    versions = f"v[1-{FORMAT_VERSION - 1}]{'*' * recipe.for_gpu}"
    if not (older := max(cache_root().glob(f"{versions}/{home.name}/hub"), default=None)):
        raise obstacle
    _log.warning("Using the build of an older logitree, since %s", obstacle)
    return older


def _local_source(model: str, recipe: Recipe) -> tuple[Path | None, Recipe]:
    path = Path(os.path.expanduser(model))  # noqa: PTH111  Path's raises for an unknown user.
    if path.suffix in (".onnx", ".gguf") and not path.exists():
        raise ModelError(f"{model} is missing")
    if not path.is_file():
        return path.resolve() if path.is_dir() else None, recipe
    if path.suffix not in (".onnx", ".gguf"):
        raise ModelError(
            f"{model} is a file: MODEL is a folder, an .onnx or .gguf file, or a Hugging Face id"
        )
    path = path.parent.resolve() / path.name  # In the Hub's cache, the file itself is a link.
    in_subfolder = path.parent.name == "onnx" and not path.with_name(TOKENIZER_FILE).exists()
    folder = path.parent.parent if in_subfolder else path.parent
    return folder, _with_weights(recipe, model, str(path.relative_to(folder)))


def _with_weights(recipe: Recipe, model: str, weights: str) -> Recipe:
    if recipe.weights not in ("auto", Path(weights).suffix[1:]):
        raise ModelError(f"{model} already names the weights: leave out --weights")
    return replace(recipe, weights=weights)


@contextmanager
def all_or_nothing(target: Path) -> Iterator[Path]:
    """A folder to write into, which becomes `target` only once it is whole and on disk."""
    # Not by process id, which two containers may have in common.
    draft = target.with_name(f".{target.name[:50]}.partial-{secrets.token_hex(4)}")
    draft.mkdir(parents=True)
    try:
        yield draft
        sync_files(draft)
        _rename(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sync_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _rename(draft: Path, target: Path) -> None:
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise ModelError(
            f"{target} is not empty any more, as when another build has written it: "
            "use what is there, remove it, or pick another folder"
        ) from None


def _lock(path: Path) -> AbstractContextManager[object]:
    waiting = "Waiting for another process that is building this model"
    return locks.exclusive(path, lambda: _log.info(waiting))


def _digest(value: object) -> str:
    return hashlib.sha256(os.fsencode(str(value))).hexdigest()[:12]
