"""ONNX Runtime's CUDA provider: its options, and why it may be out of reach."""

import ctypes
import io
from contextlib import redirect_stdout
from importlib.metadata import distributions
from pathlib import Path

import onnxruntime as ort

PROVIDER = "CUDAExecutionProvider"
INSTALL = (
    "install logitree with its gpu extra, "
    "then run `pip install --force-reinstall --no-deps onnxruntime-gpu`"
)


def options(index: int, *, exact: bool) -> dict[str, object]:
    """An `exact` arena takes what is asked of it, where the usual one doubles."""
    return {
        "device_id": index,
        "use_tf32": 0,  # It would round float32 factors to 10 bits.
        "user_compute_stream": "1",  # CUDA's default one. All sessions share it, and run in order.
        # Flash, efficient, unfused and decoder attention. cuDNN's compiles for each new shape.
        "sdpa_kernel": 1 | 2 | 16 | 512,
        "arena_extend_strategy": "kSameAsRequested" if exact else "kNextPowerOfTwo",
    }


def is_installed() -> bool:
    return any(distributions(name="onnxruntime-gpu"))


def load() -> str | None:
    """Tells why the provider cannot be had, if so."""
    if PROVIDER not in ort.get_available_providers():
        if is_installed():
            return f"onnxruntime has overwritten onnxruntime-gpu: {INSTALL}"
        return f"onnxruntime-gpu is not installed: {INSTALL}"
    with redirect_stdout(io.StringIO()):  # It prints what it misses, and stdout may hold results.
        ort.preload_dlls()  # Finds NVIDIA's libraries where pip has put them.
    return None


def missing_library() -> str | None:
    """ONNX Runtime's exception says only that CUDA is not available. The loader knows why."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed, or this container was started without GPUs"
    try:
        ctypes.CDLL(str(Path(ort.__file__).parent / "capi/libonnxruntime_providers_cuda.so"))
    except OSError as error:
        return f"a CUDA library is missing ({error}): {INSTALL}"
    return None
