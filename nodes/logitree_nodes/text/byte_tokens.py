"""The two ways in which a token's name stands for raw bytes."""

import re
from functools import lru_cache

from tokenizers.pre_tokenizers import ByteLevel

_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")  # Rust's parser takes a plus sign.

# ByteLevel writes a printable byte as itself, and the others as U+0100 and up.
_LETTERS = sorted(ByteLevel.alphabet())
_BYTES = sorted(range(256), key=lambda byte: chr(byte) not in _LETTERS)
_BYTE_OF = dict(zip(_LETTERS, _BYTES, strict=True))
_LETTER_OF = dict(zip(_BYTES, _LETTERS, strict=True))


@lru_cache(maxsize=1 << 16)
def byte_level(name: str) -> bytes:
    """A name with a letter from outside the alphabet stands for itself."""
    try:
        return bytes(_BYTE_OF[letter] for letter in name)
    except KeyError:
        return name.encode()


def byte_level_name(text: str) -> str:
    return "".join(_LETTER_OF[byte] for byte in text.encode())


def byte_fallback(name: str) -> bytes | None:
    """The byte of a name like `<0x0A>`."""
    match = _FALLBACK.fullmatch(name)
    return bytes([int(match[1], 16)]) if match else None
