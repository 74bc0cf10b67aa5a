"""Says what is wrong with JSON, where the decoder's own message would mislead."""

import re

import msgspec

_BAD_BYTE = re.compile(r"\(byte (\d+)\)")
_NOT_A_NUMBER = re.compile(rb"-?(NaN|Infinity)")
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)


def explain(text: bytes, error: msgspec.DecodeError) -> str:
    if (at := _BAD_BYTE.search(str(error))) and (word := _NOT_A_NUMBER.match(text, int(at[1]))):
        return f"{word[1].decode()} at byte {at[1]} is not JSON: write null"
    for escape in _ESCAPE.finditer(text):  # As when a text was cut inside an emoji.
        if lone := escape[1]:
            return f"{lone.decode('latin-1')} at byte {escape.start()} is half of a character"
    return str(error)
