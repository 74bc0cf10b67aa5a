"""Keeps what is slow to find and is not a time: a peer's settings, and the exact sums."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.worker import ROOT

# Another version of a peer, or of the way that it is called, may have other answers.
_PEERS = sorted([*ROOT.glob("benchmarks/peers/*.py"), ROOT / "benchmarks/peers/requirements.txt"])


def remembered(folder: Path, question: object, answer: Callable[[], Any]) -> Any:
    key = json.dumps([question, [path.read_text() for path in _PEERS]])
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        path.write_text(json.dumps(answer()))
    return json.loads(path.read_text())
