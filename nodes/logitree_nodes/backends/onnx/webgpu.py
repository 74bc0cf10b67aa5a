"""ONNX Runtime's WebGPU provider, which is a plug-in, and reaches any GPU that has Vulkan."""

from functools import cache

import onnxruntime as ort

PROVIDER = "WebGpuExecutionProvider"


def load(index: int) -> str | None:
    """Tells why the provider cannot be had, if so."""
    try:
        found = len(_adapters())
    except ImportError:
        return "onnxruntime-ep-webgpu is not installed: run `pip install 'logitree[webgpu]'`"
    return None if index < found else f"WebGPU finds {found} GPUs: check their Vulkan drivers"


def add(options: ort.SessionOptions, index: int) -> None:
    options.add_provider_for_devices([_adapters()[index]], {"enableInt64": "1"})


@cache
def _adapters() -> list[ort.OrtEpDevice]:
    import onnxruntime_ep_webgpu

    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
