"""A `model_path`, as a plain encoder or decoder: a tokenizer.json, or a BlingFire model."""

import subprocess
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from logitree_nodes.runtime.node import ModelError
from logitree_nodes.text.encoding import OPEN, PIECE
from logitree_nodes.text.names import Names
from logitree_nodes.text.tokenizer_file import automatic_bos, load_tokenizer

Encode = Callable[[str], list[int]]
Decode = Callable[[list[int]], str]

_LOAD = "import blingfire, sys; blingfire.load_model(sys.argv[1])"


def encoder(path: Path, most: int) -> Encode:
    """Gives a text's first `most` ids, with the special tokens that the tokenizer adds."""
    if path.suffix.lower() != ".json":
        return _BlingFire(path).encoder(most)
    tokenizer = load_tokenizer(path)
    bos = automatic_bos(tokenizer)

    def encode(text: str) -> list[int]:
        size = PIECE
        while True:  # No more of a long text than settles those ids.
            ids: list[int] = tokenizer.encode_batch_fast([text[:size]])[0].ids
            if size >= len(text) or len(ids) > most + OPEN:
                break
            size *= 4
        return (ids[1:] if ids[:2] == [bos, bos] else ids)[:most]

    return encode


def decoder(path: Path) -> Decode:
    """Leaves out the BOS that the encoder adds, and ids that the tokenizer lacks."""
    if path.suffix.lower() != ".json":
        return _BlingFire(path).decoder()
    tokenizer = load_tokenizer(path)
    bos, names = automatic_bos(tokenizer), Names(tokenizer)
    return lambda ids: names.decode(ids[1:] if ids[:1] == [bos] else ids)


class _BlingFire:
    def __init__(self, path: Path) -> None:
        try:
            import blingfire
        except (ImportError, OSError):
            raise ModelError(
                f"{path} is not a .json file, and a BlingFire model needs "
                "`pip install 'logitree[blingfire]'`, on x86-64"
            ) from None
        # The library aborts the process on a bad file, so another process tries it first.
        command = [sys.executable, "-P", "-c", _LOAD, str(path)]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            raise ModelError(f"{path} is missing, or is not a BlingFire model")
        self._path, self._library = path, blingfire
        self._handle: Any = blingfire.load_model(str(path))

    def encoder(self, most: int) -> Encode:
        def encode(text: str) -> list[int]:
            ids = self._library.text_to_ids(self._handle, text, most, no_padding=True)
            return [int(token) for token in ids]

        if not encode("a"):
            raise ModelError(f"{self._path} cannot encode text: the tokenizer needs a .bin model")
        return encode

    def decoder(self) -> Decode:
        anchor = next((token for token in range(1000) if self._text([token])), None)
        if anchor is None:
            raise ModelError(f"{self._path} cannot decode ids: the detokenizer needs an .i2w model")

        @lru_cache(maxsize=1 << 16)
        def known(token: int) -> bool:
            """The library would end the text at an id that it lacks, or at a zero byte."""
            return 0 <= token < 1 << 31 and bool(self._text([token, anchor]))

        return lambda ids: self._text([token for token in ids if known(token)])

    def _text(self, ids: list[int]) -> str:
        room = 512 * (len(ids) + 1)  # It returns nothing at all if the text does not fit.
        try:
            return str(
                self._library.ids_to_text(self._handle, np.array(ids, np.int32), False, room)
            )
        except UnicodeDecodeError as error:
            return error.object.decode(errors="replace")
