"""Compiles the kernels with Zig's C compiler, which pip installs.

The build hook runs this file before anything else is installed, so it imports nothing of ours.
"""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "c"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx512vnni": [*_AVX512, "-mavx512vnni"], "avx512": _AVX512, "avx2": _AVX2},
    "aarch64": {"neon": []},
}
_FLAGS = [
    *("-std=gnu23", "-O2", "-g0", "-mcpu=baseline", "-fPIC", "-fvisibility=hidden"),
    "-ffp-contract=off",  # A compiler that fuses where it likes would change the bits.
    *("-fno-math-errno", "-fno-strict-aliasing"),
    *("-Wall", "-Wextra", "-Wno-missing-field-initializers"),
    "-Wno-psabi",  # About passing wide vectors to functions, all of which are inlined.
]


def library_name() -> str:
    """So that a library for another system, or of other sources, is never taken for ours."""
    digest = hashlib.sha256()
    for path in [Path(__file__), *sorted(SOURCES.glob("*.[ch]"))]:
        digest.update(path.read_bytes())
    return f"kernels-{own_target()}-{digest.hexdigest()[:12]}.so"


def own_target() -> str:
    if sys.platform == "darwin":
        return f"{_machine()}-macos.13.0"
    return f"{_machine()}-linux-{'gnu.2.17' if platform.libc_ver()[0] == 'glibc' else 'musl'}"


def compile_library(path: Path, target: str, flags: Sequence[str] = ()) -> None:
    """`path` appears whole or not at all. A failure raises `CalledProcessError`."""
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target, *_FLAGS, *flags]
    sets = _SETS.get(target.partition("-")[0], {}) | {"plain": ["-DPLAIN"]}
    units = [["set.c", f"-DSET={name}", *own] for name, own in sets.items()]
    units += [["call.c"], ["dispatch.c"], ["launch.c"], ["register.c"]]
    with tempfile.TemporaryDirectory(dir=path.absolute().parent) as folder:
        # Or Zig would leave its cache in the user's home, and in an image's layer.
        env = {f"ZIG_{kind}_CACHE_DIR": folder for kind in ("GLOBAL", "LOCAL")} | dict(os.environ)

        def run(name: str, *arguments: str) -> str:
            result = str(Path(folder, name))
            subprocess.run([*compiler, *arguments, "-o", result], cwd=SOURCES, env=env, check=True)
            return result

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda i: run(f"{i}.o", "-c", *units[i]), range(len(units))))
        Path(run("kernels.so", "-shared", *objects)).replace(path)


def _machine() -> str:
    return platform.machine().replace("arm64", "aarch64")
