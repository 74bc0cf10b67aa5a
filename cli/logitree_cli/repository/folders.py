"""Writes the folders of a language model into a repository."""

import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from google.protobuf import text_format
from msgspec.structs import replace

from logitree_nodes.runtime import digests
from logitree_nodes.runtime.card import CARD_FILE, GRAPH_FILES, TOKENIZER_FILE
from logitree_server.host.config import ModelConfig, parse_config
from logitree_server.host.launch import WIRING
from logitree_server.host.layout import renamed, second_name
from logitree_server.host.sources import latest_version

_READ_TEXT = (
    *("tokenizer", "detokenizer", "choice_tokenizer", "rerank_tokenizer"),
    *("perplexity", "divergence", "vocabulary", "generate"),
)
# Each node gets its own copy of what it reads, so that its folder can be moved alone.
FILES = {node: [CARD_FILE, TOKENIZER_FILE] for node in _READ_TEXT} | {
    "logits": [CARD_FILE, *GRAPH_FILES],
    "scorer": [CARD_FILE],
    "detokenize_stream": [TOKENIZER_FILE],
}
_EDITABLE = "scorer"  # Its card is how a user fits it to the logits of another model.


def plain_names() -> list[str]:
    return sorted(path.parent.name for path in WIRING.glob("*/config.pbtxt"))


def write_plain(target: Path, build: Path) -> None:
    for plain in plain_names():
        _write_model(target / plain, plain, build)


def write_named(target: Path, owner: str, build: Path) -> None:
    for plain in (names := plain_names()):
        config = renamed(parse_config(WIRING / plain), owner, names)
        _write_model(target / config.name, plain, build)
        _write_config(target, config, f"`{plain}`, for the language model {owner}.")


def write_second_names(target: Path, repository: Path, owner: str) -> None:
    """For the language model that has the plain names in `repository`."""
    for plain in (name for name in plain_names() if (repository / name).is_dir()):
        config = second_name(parse_config(repository / plain), owner)
        (version := target / config.name / "1").mkdir(parents=True)
        if config.platform == "ensemble":
            (version / ".keep").touch()
        else:
            source = latest_version(repository / plain)
            _copy(source, _names(source), version)
        _write_config(target, config, f"A second name for `{plain}`.")


def write_version(target: Path, old: Path, plain: str, build: Path) -> None:
    """A version folder with another build, and all else that the old one has, as it has it."""

    def is_replaced(path: str) -> bool:
        return path == digests.DIGESTS_FILE or _is_read(path, plain) or _is_read(f"{path}/", plain)

    def left_out(folder: str, names: list[str]) -> list[str]:
        within = Path(folder).relative_to(old)
        return ["__pycache__", *(x for x in names if is_replaced((within / x).as_posix()))]

    shutil.copytree(old, target, symlinks=True, ignore=left_out)
    _fill(target, build, plain)


def _write_model(target: Path, plain: str, build: Path) -> None:
    _copy(WIRING / plain, _names(WIRING / plain), target)
    if plain in FILES:
        _fill(target / "1", build, plain)


def _write_config(repository: Path, config: ModelConfig, about: str) -> None:
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (repository / config.name / "config.pbtxt").write_text(f"# {about}\n{text}", encoding="utf-8")


def _fill(folder: Path, build: Path, node: str) -> None:
    _copy(build, [name for name in _names(build) if _is_read(name, node)], folder)
    # The build's own digests, so that a copy that has gone wrong is caught too.
    entries = {
        name: replace(entry, editable=node == _EDITABLE)
        for name, entry in digests.read(build).items()
        if _is_read(name, node)
    }
    if entries:
        digests.write(folder, entries)


def _is_read(name: str, node: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in FILES[node])


def _names(folder: Path) -> list[str]:
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [str(path) for path in files if "__pycache__" not in path.parts]


def _copy(source: Path, names: list[str], target: Path) -> None:
    """`copytree` would hide the cause of a failure in a list, and copy read-only modes."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
