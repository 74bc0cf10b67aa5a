"""ONNX Runtime's WebGPU provider, which is a plug-in, and reaches any GPU that has Vulkan."""

import threading
import weakref
from functools import cache

import onnxruntime as ort

PROVIDER = "WebGpuExecutionProvider"
# Sessions share a command encoder and lists of buffers, so two threads at once crash the process.
TURN = threading.RLock()


def load(index: int) -> str | None:
    """Tells why the provider cannot be had, if so."""
    try:
        with TURN:  # Or two threads could each register the library.
            found = len(_adapters())
    except ImportError:
        return "onnxruntime-ep-webgpu is not installed: run `pip install 'logitree[webgpu]'`"
    return None if index < found else f"WebGPU finds {found} GPUs: check their Vulkan drivers"


def add(options: ort.SessionOptions, index: int) -> None:
    options.add_provider_for_devices([_adapters()[index]], {"enableInt64": "1"})


def free_in_turn(owner: object) -> None:
    """Any thread may be the last to hold a session or a tensor."""
    attributes = vars(owner)

    def free() -> None:
        with TURN:
            attributes.clear()

    weakref.finalize(owner, free).atexit = False


@cache
def _adapters() -> list[ort.OrtEpDevice]:
    import onnxruntime_ep_webgpu

    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
