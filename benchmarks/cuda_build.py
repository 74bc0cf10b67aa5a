"""Times a build for CUDA of Llama-3.1-8B's shapes, beside a copy of its files. It needs no GPU, and
36 GB in $TMPDIR. Both end with their files on the disk."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import checkpoints
from benchmarks.report import HEADER, row

_TARGET = 3


def main(precisions: list[str]) -> None:
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        checkpoints.write(checkpoints.SHAPES["llama-3.1-8b"].config, model)

        def seconds(*command: object) -> float:
            os.sync()
            started, environment = time.perf_counter(), os.environ | {"LOGITREE_CACHE": str(out)}
            subprocess.run([*map(str, command)], env=environment, check=True, capture_output=True)
            os.sync()
            taken = time.perf_counter() - started
            shutil.rmtree(out)
            return taken

        for precision in precisions:
            copy = seconds("cp", "-r", "--reflink=never", model, out)
            words = "serve", model, "--device=cuda", f"--precision={precision}"
            build = seconds(sys.executable, "-m", "benchmarks.gpu.build", *words)
            result = f"{build:.0f} s against {copy:.0f} s, {build / copy:.1f}x"
            row(
                f"A build in {precision}, against a copy",
                result,
                f"{_TARGET}x",
                build <= _TARGET * copy,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["float32", "float16", "bfloat16"])
