"""The C itself: its warnings, its sanitizers, and what it assumes of ONNX Runtime."""

import os
import re
import subprocess
import sys

import pytest

from logitree_nodes.kernels.compiler import SOURCES, compile_library, own_target
from tests.support.servers import ROOT

pytestmark = [pytest.mark.native, pytest.mark.timeout(900)]

OVERRUN = """
import sys
from ctypes import CDLL, c_double, c_float, c_int64
CDLL(sys.argv[1]).logitree_exp_sum(0, (c_float * 1024)(), c_int64(1040), c_double(1), None, None)
"""


def test_the_kernels_pass_their_tests_under_sanitizers(tmp_path):
    """Zig instruments the code, and GCC's runtime, which has the same interface, watches it."""
    library = tmp_path / "kernels.so"
    flags = [
        *("-Werror", "-O0", "-fsanitize=undefined", "-fsanitize-trap=undefined"),
        *("-Xclang", "-fsanitize=address", "-mllvm", "-asan-guard-against-version-mismatch=0"),
    ]
    compile_library(library, own_target(), flags)
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    env = os.environ | {
        "SANITISED_KERNELS": str(library),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    control = subprocess.run([sys.executable, "-c", OVERRUN, library], env=env, capture_output=True)
    assert b"heap-buffer-overflow" in control.stderr
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "tests/nodes/kernels"]
    subprocess.run(command, cwd=ROOT, env=env, check=True)


def test_it_compiles_for_a_mac_without_warnings(tmp_path):
    compile_library(library := tmp_path / "kernels.so", "aarch64-macos.13.0", ["-Werror"])
    assert b"RegisterCustomOps" in library.read_bytes()


def test_what_we_declare_of_onnx_runtime_is_where_its_header_has_it(tmp_path):
    install = ["micromamba", "create", "-qy", "-p", tmp_path / "ort", "-c", "conda-forge"]
    subprocess.run([*install, "--no-deps", "onnxruntime-cpp=*=*cpu"], check=True)
    [header] = tmp_path.rglob("onnxruntime_c_api.h")
    members = re.search(r"struct CustomOp {(.*?)};", (SOURCES / "ort.h").read_text(), re.S)[1]
    names = re.findall(r"\*([A-Z]\w+)", members)
    assert len(names) == 25
    lines = [
        f'#include "{header}"\n#include "{SOURCES}/ort.h"',
        "#define AT(n, name, ...) static_assert(offsetof(OrtApi, name) == n * sizeof(void *));",
        "ORT_FUNCTIONS(AT)",
        "static_assert(ORT_BAD_ARGUMENT == (int)ORT_INVALID_ARGUMENT);",
        "static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi));",
        "static_assert(INPUT_OUTPUT_OPTIONAL == true && OrtMemTypeDefault == 0);",
        *(f"static_assert(offsetof(OrtCustomOp, {x}) == offsetof(CustomOp, {x}));" for x in names),
        *(
            f"static_assert({x} == (int)ONNX_TENSOR_ELEMENT_DATA_TYPE_{x});"
            for x in ("FLOAT", "INT16", "INT64", "FLOAT16", "DOUBLE", "BFLOAT16")
        ),
    ]
    (tmp_path / "check.c").write_text("\n".join(lines))
    compiler = [sys.executable, "-m", "ziglang", "cc", "-std=gnu23", "-c", "check.c"]
    subprocess.run(compiler, cwd=tmp_path, check=True)
