"""`logitree build`"""

import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from logitree_cli.hosting import WIRING, built
from logitree_nodes import ModelError
from logitree_nodes.builder.store import all_or_nothing, room_in
from logitree_nodes.runtime import card

_CARD, _TOKENIZER = card.CARD_FILE, card.TOKENIZER_FILE
_GRAPHS = f"{card.TRUNK_FILE}*", f"{card.HEAD_FILE}*", f"{Path(card.EXPORT_FILE).parent}/**/*"
_READ_TEXT = "tokenizer", "detokenizer", "choice_tokenizer", "perplexity", "vocabulary", "generate"
# Each node gets its own copy of what it reads, so that its folder can be moved alone.
_FILES = {"logits": [_CARD, *_GRAPHS], "scorer": [_CARD], "detokenize_stream": [_TOKENIZER]}
_FILES |= {node: [_CARD, _TOKENIZER] for node in _READ_TEXT}


def run(arguments: Namespace) -> None:
    out: Path = arguments.out
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ModelError(f"{out} exists, and is not an empty folder")
    model = built(arguments, arguments.model, arguments.device)
    with room_in(out, "pick another --out"), all_or_nothing(out.resolve()) as draft:
        shutil.copytree(
            WIRING, draft, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
        )
        for node, patterns in _FILES.items():
            for path in (path for pattern in patterns for path in model.glob(pattern)):
                if path.is_file():
                    copy = draft / node / "1" / path.relative_to(model)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy)
    print(
        f"Serve it with: logitree serve --model-repository {shlex.quote(str(out))}", file=sys.stderr
    )
