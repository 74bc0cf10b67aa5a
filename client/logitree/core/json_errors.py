"""Says what is wrong with JSON, where the decoder's own message would mislead."""

import re
from collections.abc import Callable, Mapping

import msgspec

_BAD_BYTE = re.compile(r"\(byte (\d+)\)")
_NOT_A_NUMBER = re.compile(rb"-?(NaN|Infinity)")
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)
_TYPES = {
    "int": "an integer",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}
# What the decoder says of a value, and what follows that value's name in its place.
_REWORDED: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"Expected `([^`]*)`, got `(\w+)`": lambda m: f"must be {_types(m[1])}, not {_types(m[2])}",
    r"Expected `\w+` >= (.*)": r"must be at least \1",
    r"Expected `\w+` <= (.*)": r"must be at most \1",
    r"Expected `\w+` of length >= 1": "is empty",
    r"Object missing required field (.*)": r"needs the field \1",
    r"Object contains unknown field (.*)": r"has the unknown field \1: leave it out",
    r"Number out of range": "is too large a number",
}


def explain(text: bytes, error: msgspec.DecodeError, rules: Mapping[str, str] | None = None) -> str:
    """`rules` say what some of the top fields must be, where their types say too little."""
    if isinstance(error, msgspec.ValidationError):
        return _invalid(str(error), rules or {})
    if (at := _BAD_BYTE.search(str(error))) and (word := _NOT_A_NUMBER.match(text, int(at[1]))):
        return f"{word[1].decode()} at byte {at[1]} is not JSON: write null"
    for escape in _ESCAPE.finditer(text):  # As when a text was cut inside an emoji.
        if lone := escape[1]:
            return f"{lone.decode('latin-1')} at byte {escape.start()} is half of a character"
    if "truncated" in str(error):
        return "it ends before its JSON does" if text.strip() else "it is empty"
    return str(error)


def _invalid(message: str, rules: Mapping[str, str]) -> str:
    cause, _, where = message.partition(" - at `")
    path = where.rpartition("$")[2].strip("`.")
    if rule := rules.get(field := re.split(r"[.[]", path)[0]):
        return f"{field} {rule}"
    subject = f"a key of {path}" if where.startswith("key") else path or "it"
    for pattern, words in _REWORDED.items():
        if re.fullmatch(pattern, cause):
            return f"{subject} {re.sub(pattern, words, cause)}"
    return f"{subject}: {cause}"


def _types(names: str) -> str:
    return " or ".join(_TYPES.get(name, name) for name in names.split(" | "))
