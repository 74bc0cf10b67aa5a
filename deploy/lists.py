"""Writes what an image installs, a folder for each layer: lists.py FOLDER KIND [EXTRA ...]"""

import re
import shutil
import sys
import tomllib
from pathlib import Path

_SOURCE = Path(__file__).parents[1]


def main(out: str, kind: str, *wanted: str) -> None:
    settings = tomllib.loads((_SOURCE / "pyproject.toml").read_text())
    libraries, extras = (settings["project"][x] for x in ("dependencies", "optional-dependencies"))
    common = pins = (_SOURCE / "constraints.txt").read_text()

    def of_extras(*names: str) -> list[str]:
        found = []
        for line in (line for name in names for line in extras[name]):
            own = re.fullmatch(r"logitree\[(.*)]", line)
            found += of_extras(*own[1].split(",")) if own else [line]
        return found

    if kind != "cpu":  # ONNX Runtime's two packages would overwrite each other.
        libraries = [x for x in libraries if not x.startswith("onnxruntime")] + of_extras("gpu")
        pins += (_SOURCE / "deploy/cuda-constraints.txt").read_text()
    if kind == "triton":  # Its Python backend may be compiled for numpy 1.
        pins = re.sub(r"(?m)^numpy==.*", "numpy==1.26.4", pins)
    layers = {
        "tools": (settings["build-system"]["requires"] + of_extras("compiler"), common),
        "libraries": (libraries, pins),
        "extras": (of_extras(*wanted), pins),
    }
    for name, (requirements, constraints) in layers.items():
        (folder := Path(out, name)).mkdir(parents=True)
        (folder / "requirements.txt").write_text("\n".join(requirements))
        (folder / "constraints.txt").write_text(constraints)
        shutil.copyfile(_SOURCE / "deploy/install.sh", folder / "install.sh")


if __name__ == "__main__":
    main(*sys.argv[1:])
