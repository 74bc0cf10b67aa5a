"""`logitree build`"""

import shlex
import shutil
import sys
from argparse import Namespace
from fnmatch import fnmatchcase
from os.path import realpath
from pathlib import Path

from msgspec.structs import replace

from logitree_cli.hosting import WIRING, built
from logitree_nodes import ModelError
from logitree_nodes.builder.store import all_or_nothing
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.card import CARD_FILE, GRAPH_FILES, TOKENIZER_FILE
from logitree_nodes.runtime.disk import try_writing, writing

_READ_TEXT = (
    *("tokenizer", "detokenizer", "choice_tokenizer", "rerank_tokenizer"),
    *("perplexity", "vocabulary", "generate"),
)
# Each node gets its own copy of what it reads, so that its folder can be moved alone.
_FILES = {node: [CARD_FILE, TOKENIZER_FILE] for node in _READ_TEXT} | {
    "logits": [CARD_FILE, *GRAPH_FILES],
    "scorer": [CARD_FILE],
    "detokenize_stream": [TOKENIZER_FILE],
}
_EDITABLE = "scorer"  # Its card is how a user fits it to the logits of another model.


def run(arguments: Namespace) -> None:
    out: Path = arguments.out
    with writing(out, "pick another --out"):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} exists, and is not an empty folder: pick another --out")
        try_writing(target := Path(realpath(out)))
        model = built(arguments, arguments.model, arguments.device)
        with all_or_nothing(target) as draft:
            _copy(WIRING, [name for name in _names(WIRING) if "__pycache__" not in name], draft)
            for node in _FILES:
                _fill(draft / node / "1", model, node)
    print(
        f"Serve it with: logitree serve --model-repository {shlex.quote(str(out))}", file=sys.stderr
    )


def _fill(folder: Path, model: Path, node: str) -> None:
    def is_read(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in _FILES[node])

    _copy(model, list(filter(is_read, _names(model))), folder)
    # The build's own digests, so that a copy that has gone wrong is caught too.
    entries = {
        name: replace(entry, editable=node == _EDITABLE)
        for name, entry in digests.read(model).items()
        if is_read(name)
    }
    if entries:
        digests.write(folder, entries)


def _names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _copy(source: Path, names: list[str], target: Path) -> None:
    """`copytree` would hide the cause of a failure in a list, and copy read-only modes."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
