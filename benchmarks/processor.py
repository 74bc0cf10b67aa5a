"""What the processor is called, and which instructions it has."""

import os
import platform
import re
from pathlib import Path

_FILE = Path("/proc/cpuinfo")
_INFO = _FILE.read_text() if _FILE.exists() else ""
_NAMED = re.search(r"model name\s*: (.*)", _INFO)

NAME = f"{os.cpu_count()} cores of {_NAMED[1] if _NAMED else platform.machine()}"
HAS_VNNI = "avx512_vnni" in _INFO.split()
HAS_BFLOAT16 = not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_INFO.split())
