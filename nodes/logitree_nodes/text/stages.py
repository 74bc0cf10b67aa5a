"""The decoders of the `tokenizers` library, as stages that take one token at a time.

A decoder maps a list of tokens to another. What it does within a token is left to the library, so
a stage here holds only what depends on the neighbours.
"""

import codecs
import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from tokenizers import Tokenizer

from logitree_nodes.text.byte_tokens import byte_fallback, byte_level

_Decode = Callable[[list[str]], str]
_Config = dict[str, Any]

_UNKNOWN = "\ufffd"
_utf8_decoder = codecs.getincrementaldecoder("utf-8")


class Stage:
    def push(self, token: str) -> list[str]:
        raise NotImplementedError

    def push_all(self, tokens: list[str]) -> list[str]:
        return [out for token in tokens for out in self.push(token)]

    def flush(self) -> list[str]:
        return []

    def promise(self, start: int) -> str:
        """How the text of what it holds will begin whatever comes next, from character `start`."""
        return ""


def decoders_of(tokenizer: Tokenizer) -> list[_Config] | None:
    """The steps of its decoder, in order, if it has one."""
    try:
        return tokenizer.decoder and list(_flatten(json.loads(tokenizer.decoder.__getstate__())))
    except Exception:  # One that is written in Python. The library raises nothing more specific.
        return [{"type": "custom"}]


def stages_of(decoders: list[_Config] | None) -> list[Stage] | None:
    """Stages whose last outputs join to the decoder's text, or None if it is not understood."""
    if decoders is None:
        return [_EachToken(" ".join, later=[""])]
    stages: list[Stage] = []
    fused = False  # Then all is one token, which passes on in fragments.
    for config in decoders:
        match config["type"], fused:
            case "Fuse", _:
                if stages and not fused:
                    stages[-1] = _Eager(stages[-1])
                fused = True
            case "ByteLevel", False:
                stages.append(_ByteLevel())
                fused = True
            case "Strip", True:
                stages.append(_StripText(config["content"], config["start"], config["stop"]))
            case "Metaspace" | "WordPiece", False:
                stages.append(_EachToken(_library(json.dumps(config)), later=[""]))
            case "Replace" | "Strip", False:
                stages.append(_EachToken(_library(json.dumps(config)), later=[]))
            case "BPEDecoder", False:
                stages.append(_Suffix(_library(json.dumps(config))))
            case "CTC", False:
                stages.append(_Ctc(_library(json.dumps(config))))
            case "ByteFallback", False:
                stages.append(_ByteFallback())
            case _:
                return None
    return stages if fused or not stages else [*stages[:-1], _Eager(stages[-1])]


def _flatten(config: _Config) -> Iterator[_Config]:
    if config["type"] != "Sequence":
        yield config
    for inner in config.get("decoders", ()):
        yield from _flatten(inner)


@lru_cache(maxsize=64)
def _library(config: str) -> _Decode:
    empty = '"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}'
    decode: _Decode = Tokenizer.from_str(f'{{{empty}, "decoder": {config}}}').decoder.decode
    return decode


class _Eager(Stage):
    """Where no later stage needs whole tokens, this sends what a stage promises ahead of time."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._ahead = stage, 0

    def push(self, token: str) -> list[str]:
        text = "".join(self._stage.push(token))
        unsent, ahead = text[self._ahead :], max(self._ahead - len(text), 0)
        promise = self._stage.promise(ahead)
        self._ahead = ahead + len(promise)
        return [unsent + promise]

    def flush(self) -> list[str]:
        return ["".join(self._stage.flush())[self._ahead :]]


class _EachToken(Stage):
    """For a decoder that at most tells the first token from the rest, which go behind `later`."""

    def __init__(self, decode: _Decode, later: list[str]) -> None:
        self._decode, self._later = decode, later
        self._before: list[str] = []

    def push(self, token: str) -> list[str]:
        before, self._before = self._before, self._later
        return [self._decode([*before, token])]


class _Suffix(Stage):
    """A word's suffix becomes a space, except in the last token."""

    def __init__(self, decode: _Decode) -> None:
        self._decode = decode
        self._held: list[str] = []

    def push(self, token: str) -> list[str]:
        held, self._held = self._held, [token]
        return [self._decode([name, ""]) for name in held]

    def flush(self) -> list[str]:
        return [self._decode([name]) for name in self._held]

    def promise(self, start: int) -> str:
        return commonprefix([self._decode(self._held), self._decode([*self._held, ""])])[start:]


class _Ctc(Stage):
    def __init__(self, decode: _Decode) -> None:
        self._decode = decode
        self._previous: str | None = None

    def push(self, token: str) -> list[str]:
        repeated, self._previous = token == self._previous, token
        return [text] if not repeated and (text := self._decode([token])) else []


class _Utf8:
    """Python's decoder waits after the start of a surrogate, which no byte can make valid."""

    def __init__(self, errors: str) -> None:
        self._decoder = _utf8_decoder(errors)

    def feed(self, data: bytes, *, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        waiting, _ = self._decoder.getstate()
        return text + self._decoder.decode(b"", True) if b"\xed\xa0" <= waiting < b"\xee" else text


class _ByteLevel(Stage):
    def __init__(self) -> None:
        self._utf8 = _Utf8("replace")

    def push(self, token: str) -> list[str]:
        return self.push_all([token])

    def push_all(self, tokens: list[str]) -> list[str]:
        return [self._utf8.feed(b"".join(map(byte_level, tokens)))]

    def flush(self) -> list[str]:
        return [self._utf8.feed(b"", final=True)]


class _ByteFallback(Stage):
    """A run of byte tokens is its text if all of it is valid, and else one U+FFFD for each byte.

    So even a valid character stays in doubt until its run ends.
    """

    def __init__(self) -> None:
        self._start_run()

    def _start_run(self) -> None:
        self._utf8: _Utf8 | None = _Utf8("strict")  # None once the run is invalid.
        self._characters: list[str] = []
        self._bytes = 0

    def push(self, token: str) -> list[str]:
        if (byte := byte_fallback(token)) is None:
            return [*self.flush(), token]
        self._bytes += 1
        return self._feed(byte, final=False)

    def flush(self) -> list[str]:
        tokens = self._feed(b"", final=True) or (["".join(self._characters)] if self._bytes else [])
        self._start_run()
        return tokens

    def promise(self, start: int) -> str:
        """A real U+FFFD at the start of a run is one either way. A byte adds one at most."""
        return _UNKNOWN if self._characters[start : start + 1] == [_UNKNOWN] else ""

    def _feed(self, data: bytes, *, final: bool) -> list[str]:
        try:
            if self._utf8:
                self._characters += self._utf8.feed(data, final=final)
                return []
        except UnicodeDecodeError:
            self._utf8, self._characters = None, []
        count, self._bytes = self._bytes, 0
        return [_UNKNOWN] * count


class _StripText(Stage):
    """Strip, on the one token that is left once all are fused."""

    def __init__(self, content: str, start: int, stop: int) -> None:
        self._content, self._start, self._stop = content, start, stop
        self._held = ""

    def push(self, token: str) -> list[str]:
        cut = min(len(token) - len(token.lstrip(self._content)), self._start)
        self._start = self._start - cut if cut == len(token) else 0
        text = self._held + token[cut:]
        end = max(len(text.rstrip(self._content)), len(text) - self._stop)
        self._held = text[end:]
        return [text[:end]]
