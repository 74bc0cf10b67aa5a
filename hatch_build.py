"""Compiles the kernels into a wheel, or into the checkout for an editable install."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_KERNELS = Path(__file__).parent / "nodes/logitree_nodes/kernels"
_COMPILER = runpy.run_path(str(_KERNELS / "compiler.py"))
_IN_CHECKOUT = _KERNELS / _COMPILER["library_name"]()


class Kernels(BuildHookInterface):
    def dependencies(self) -> list[str]:
        extras = self.metadata.config["project"]["optional-dependencies"]
        return [] if _IN_CHECKOUT.exists() else extras["compiler"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()  # The checkout may be read-only.
        library, target = _IN_CHECKOUT, _COMPILER["own_target"]()
        if not library.exists():
            if version == "editable":
                for outdated in _KERNELS.glob("*.so"):
                    outdated.unlink(missing_ok=True)
            else:
                library = Path(self._folder.name, library.name)
            _COMPILER["compile_library"](library, target)
        if version != "editable":
            build_data["force_include"][str(library)] = f"logitree_nodes/kernels/{library.name}"
            build_data["pure_python"], build_data["tag"] = False, f"py3-none-{_platform(target)}"


def _platform(target: str) -> str:
    machine = target.partition("-")[0]
    if target.endswith("gnu.2.17"):
        return f"manylinux_2_17_{machine}"
    if target.endswith("macos.13.0"):
        return f"macosx_13_0_{machine.replace('aarch64', 'arm64')}"
    return sysconfig.get_platform().replace("-", "_")
