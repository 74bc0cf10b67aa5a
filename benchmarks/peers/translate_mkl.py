"""CTranslate2 in int16, which it has only through Intel's MKL.

On an AMD processor it takes MKL only when told to, and float32 is then half as fast. A process
chooses once, at the import, so this type has a process of its own.
"""

import os
import platform

if platform.machine() == "x86_64":
    os.environ["CT2_USE_MKL"] = "1"

import ctranslate2

from benchmarks.peers.translate import offer, score

__all__ = ["offer", "score", "types"]


def types(has_bfloat16: bool) -> list[str]:
    return ["int16"] if "int16" in ctranslate2.get_supported_compute_types("cpu") else []
