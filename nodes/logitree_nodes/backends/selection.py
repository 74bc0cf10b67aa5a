"""Chooses the processor that a model runs on, and says why a GPU cannot be had."""

import logging
import re
from dataclasses import replace
from importlib.util import find_spec

import onnxruntime as ort

from logitree_nodes.backends.cores import usable_cores
from logitree_nodes.backends.cuda.driver import Context
from logitree_nodes.backends.cuda.tiles import OLDEST
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx import cuda_provider as cuda
from logitree_nodes.backends.onnx import webgpu
from logitree_nodes.backends.onnx.memory import Memory
from logitree_nodes.backends.onnx.session import cause
from logitree_nodes.kernels.loader import NoKernels, choose_isa, launcher
from logitree_nodes.runtime.card import Card, Feature
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

_NO_KERNELS = "Using ONNX Runtime's operators and not logitree's kernels, since %s"
_MOST_THREADS = 1024  # ONNX Runtime ends the process if the system refuses it one.


def choose_device(name: str, threads: int = 0) -> Device:
    check_device(name)
    check_threads(threads)
    threads = threads or usable_cores()
    gpu = replace(_named_gpu(name) or Device("cuda"), threads=threads)
    if name == "cpu":
        return Device(threads=threads)
    if name == "auto" and (obstacle := _obstacle(gpu)):
        # Whoever has installed the GPU package expects a GPU, and hosts show warnings by default.
        if cuda.is_installed():
            _log.warning("Running on the CPU, since %s", obstacle)
        else:
            _log.info("Running on the CPU, since onnxruntime-gpu is not installed")
        return Device(threads=threads)
    _log.info("Running on %s", gpu)
    return gpu


def device_again(name: str, threads: int) -> Device:
    """What `choose_device` has chosen for another node, whose log has said why."""
    gpu = (_named_gpu(name) or Device("cuda")) if means_gpu(name) else Device()
    return replace(gpu, threads=threads or usable_cores())


def has_cuda_kernels(device: Device, card: Card) -> bool:
    """Whether it and the model can use them. The log says why not."""
    if device.kind != "cuda":
        return False
    if obstacle := cuda_kernels_obstacle(device, card):
        _log.warning(_NO_KERNELS, obstacle)
    return not obstacle


def cuda_kernels_obstacle(device: Device, card: Card) -> str | None:
    if card.for_kernels:
        return "the model was built for a CPU"
    if not card.for_cuda:
        return f"the model is in format {card.format_version}: build it again"
    if not find_spec("triton"):
        return "triton is not installed: install logitree with its gpu extra"
    if (capability := Context(device.index).capability) < OLDEST:
        return f"this GPU's compute capability is {capability / 10}, and they need {OLDEST / 10}"
    try:
        launcher()
    except NoKernels as reason:
        return str(reason)
    return None


def with_c_kernels(device: Device, card: Card) -> Device:
    """The device with them, if it and the model can use them. The log says which, or why not."""
    if not device.profile.c_kernels:
        if card.for_kernels:
            _log.warning(
                "The model was built for a CPU, and takes up to 10 bytes a weight to load on a "
                "GPU: build it with --device %s, in float32, float16 or bfloat16",
                device.kind,
            )
        elif card.precision == "float16" and card.lacks(Feature.FLOAT16_GRAPHS):
            _log.warning(
                "The model is in format %d, which is slow on a GPU, and may hide an overflow: "
                "build it again",
                card.format_version,
            )
        return device
    obstacle = None
    if card.lacks(Feature.C_KERNELS):
        obstacle = f"the model is in format {card.format_version}: build it again"
    elif not card.for_kernels:
        obstacle = "the model was built for a GPU: build it with --device cpu, in float32 or int16"
    try:
        isa = choose_isa(obstacle)
    except NoKernels as reason:
        _log.warning(_NO_KERNELS, reason)
        return device
    _log.info("Using logitree's %s kernels on %d threads", isa, device.threads)
    return replace(device, isa=isa)


def means_gpu(name: str) -> bool:
    """Only `auto` looks at this machine, so that one with no GPU can build for another."""
    return not _obstacle(Device("cuda")) if name == "auto" else _named_gpu(name) is not None


def check_threads(threads: int) -> None:
    if threads > _MOST_THREADS:
        raise ModelError(f"threads must be at most {_MOST_THREADS}, or 0 for one per core")


def check_device(name: str) -> None:
    """Only `auto` may settle for the CPU."""
    if (gpu := _named_gpu(name)) and (obstacle := _obstacle(gpu)):
        raise ModelError(f"cannot run on {name}, since {obstacle}")


def _named_gpu(name: str) -> Device | None:
    if not (parts := re.fullmatch(r"auto|cpu|(cuda|webgpu)(?::([0-9]{1,4}))?", name)):
        raise ModelError(
            f"the device must be auto, cpu, cuda, cuda:N, webgpu or webgpu:N, not {name!r}"
        )
    return Device(parts[1], int(parts[2] or 0)) if parts[1] else None


def _obstacle(gpu: Device) -> str | None:
    """A GPU may allocate, and yet be one that the package has no kernels for. So this runs one."""
    if obstacle := cuda.load() if gpu.kind == "cuda" else webgpu.load(gpu.index):
        return obstacle
    ort.set_default_logger_severity(3)  # Or each ScatterND warns that slots must not repeat.
    try:
        Memory(gpu).prove()
    except Exception as error:  # ONNX Runtime's errors have no common base.
        missing = cuda.missing_library() if gpu.kind == "cuda" else None
        return missing or f"ONNX Runtime cannot use that GPU ({cause(error)})"
    return None
