"""Chooses the processor that a model runs on, and says why a GPU cannot be had."""

import ctypes
import io
import logging
import re
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike

from logitree_nodes.backends.cores import usable_cores
from logitree_nodes.backends.plan import PLANS, Plan
from logitree_nodes.kernels.loader import NoKernels, choose_isa
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

_MOST_THREADS = 1024  # ONNX Runtime ends the process if the system refuses it one.

_CUDA = "CUDAExecutionProvider"
_INSTALL = (
    "run `pip uninstall -y onnxruntime onnxruntime-gpu`, "
    "then `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
)


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    threads: int = 1
    isa: str | None = None  # The instruction set of our kernels, if they are in use.

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    @property
    def plan(self) -> Plan:
        return PLANS[self.kind]

    @property
    def provider(self) -> tuple[str, dict[str, int]]:
        if self.kind == "cpu":
            return "CPUExecutionProvider", {}
        # TF32, which is on by default, would round float32 factors to 10 bits.
        return _CUDA, {"device_id": self.index, "use_tf32": 0}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self.kind, self.index)


def choose_device(name: str, threads: int = 0) -> Device:
    check_device(name)
    check_threads(threads)
    threads = threads or usable_cores()
    gpu = Device("cuda", int(name.partition(":")[2] or 0), threads)
    if name == "cpu":
        return Device(threads=threads)
    if name == "auto" and (obstacle := _obstacle(gpu)):
        # Whoever has installed the GPU package expects a GPU, and hosts show warnings by default.
        level = logging.WARNING if _installed("onnxruntime-gpu") else logging.INFO
        _log.log(level, "Running on the CPU, since %s", obstacle)
        return Device(threads=threads)
    ort.set_default_logger_severity(3)  # Or each ScatterND warns that slots must not repeat.
    _log.info("Running on %s", gpu)
    return gpu


def with_kernels(device: Device, card: Card) -> Device:
    """The device with our kernels, if it and the model can use them. The log says which, or why."""
    if not device.plan.kernels:
        if card.for_kernels:
            _log.warning(
                "The model was built for a CPU, and takes up to 10 bytes a weight to load on a "
                "GPU: build it with --device cuda, in float32 or float16"
            )
        return device
    obstacle = None
    if card.format_version < 3:
        obstacle = f"the model is in format {card.format_version}: build it again"
    elif not card.for_kernels:
        obstacle = "the model was built for a GPU: build it with --device cpu, in float32 or int16"
    try:
        isa = choose_isa(obstacle)
    except NoKernels as reason:
        _log.warning("Using ONNX Runtime's operators and not logitree's kernels, since %s", reason)
        return device
    _log.info("Using logitree's %s kernels on %d threads", isa, device.threads)
    return replace(device, isa=isa)


def means_gpu(name: str) -> bool:
    """Only `auto` looks at this machine, so that one with no GPU can build for another."""
    return not _obstacle(Device("cuda")) if name == "auto" else _named_gpu(name) is not None


def _named_gpu(name: str) -> Device | None:
    if not (parts := re.fullmatch(r"auto|cpu|(cuda)(?::([0-9]{1,4}))?", name)):
        raise ModelError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return Device("cuda", int(parts[2] or 0)) if parts[1] else None


def check_threads(threads: int) -> None:
    if threads > _MOST_THREADS:
        raise ModelError(f"threads must be at most {_MOST_THREADS}, or 0 for one per core")


def check_device(name: str) -> None:
    """Only `auto` may settle for the CPU."""
    if (gpu := _named_gpu(name)) and (obstacle := _obstacle(gpu)):
        advice = "" if _CUDA in ort.get_available_providers() else f": {_INSTALL}"
        raise ModelError(f"cannot run on {name}, since {obstacle}{advice}")


def _obstacle(gpu: Device) -> str | None:
    if _CUDA not in ort.get_available_providers():
        if _installed("onnxruntime-gpu"):
            return "onnxruntime has overwritten onnxruntime-gpu"
        return "onnxruntime-gpu is not installed"
    with redirect_stdout(io.StringIO()):  # It prints what it misses, and stdout may hold results.
        ort.preload_dlls()  # Finds NVIDIA's libraries where pip has put them.
    try:
        gpu.empty((1,), np.float32)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        brief = re.search(r"CUDA failure [^;]+", str(error))  # Amid C++ signatures.
        cause = (brief[0] if brief else str(error)).strip()
        return _missing_library() or f"ONNX Runtime cannot use that GPU ({cause})"
    return None


def _missing_library() -> str | None:
    """ONNX Runtime's exception says only that CUDA is not available. The loader knows why."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed, or this container was started without GPUs"
    try:
        ctypes.CDLL(str(Path(ort.__file__).parent / "capi/libonnxruntime_providers_cuda.so"))
    except OSError as error:
        return f"a CUDA library is missing ({error}): {_INSTALL}"
    return None


def _installed(package: str) -> bool:
    return any(distributions(name=package))
