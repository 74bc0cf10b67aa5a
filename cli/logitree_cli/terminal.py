"""What is said on a terminal. Names and values from files are shown, and never obeyed."""

import logging
import re
import sys

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_RAW_IN_JSON = re.compile(rb"\xc2([\x80-\x9f])")


def shown(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def shown_json(data: bytes) -> bytes:
    """JSON escapes only the first 32 control characters by itself."""
    return _RAW_IN_JSON.sub(lambda found: b"\\u%04x" % found[1][0], data)


def say(*lines: str) -> None:
    print(*map(shown, lines), sep="\n", file=sys.stderr)


class LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return shown(super().format(record))
