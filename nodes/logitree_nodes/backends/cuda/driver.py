"""The little that we ask of NVIDIA's driver.

All work goes to its default stream, as ONNX Runtime's does. So it runs in the order that it was
queued in, and memory that one kernel has finished with may go to the next at once.
"""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.node import ModelError

_PROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # A device's attributes.
_DYNAMIC_SHARED_BYTES = 8  # A function's.
_BLOCKING_WITHOUT_TIMING = 3  # An event's flags.
_OUT_OF_MEMORY = 2


class CudaError(ModelError):
    pass


class OutOfMemory(CudaError):
    pass


@cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def address_of(function: str) -> int:
    return ctypes.cast(getattr(library(), function), c_void_p).value or 0


def _call(function: str, *arguments: object) -> None:
    if code := getattr(library(), function)(*arguments):
        library().cuGetErrorString(code, byref(text := ctypes.c_char_p()))
        kind = OutOfMemory if code == _OUT_OF_MEMORY else CudaError
        raise kind(f"CUDA's {function} failed: {(text.value or b'error').decode()}")


class Context:
    """The one that ONNX Runtime has on that GPU."""

    def __init__(self, index: int) -> None:
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device := c_int()), index)
        _call("cuDevicePrimaryCtxRetain", byref(handle := c_void_p()), device)
        self._handle = handle
        self.enter()

        def attribute(number: int) -> int:
            _call("cuDeviceGetAttribute", byref(value := c_int()), number, device)
            return value.value

        self.capability = 10 * attribute(_MAJOR) + attribute(_MINOR)
        self.processors, self.shared_bytes = attribute(_PROCESSORS), attribute(_SHARED_BYTES)

    def enter(self) -> None:
        """A thread must, before it asks for anything else here."""
        _call("cuCtxSetCurrent", self._handle)

    def is_lost(self) -> bool:
        """After one access outside its memory, a process can do nothing more on that GPU."""
        return bool(library().cuCtxSynchronize())

    def free_bytes(self) -> int:
        self.enter()
        _call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def release_with(self, owner: object, function: str, handle: c_void_p) -> None:
        """In whichever thread drops the owner, and not before all that is queued has run."""

        def release(context: c_void_p) -> None:
            with suppress(CudaError):  # A GPU that is lost has nothing to give back.
                _call("cuCtxPushCurrent_v2", context)
                try:
                    _call("cuCtxSynchronize")
                    _call(function, handle)
                finally:
                    _call("cuCtxPopCurrent_v2", byref(c_void_p()))

        weakref.finalize(owner, release, self._handle).atexit = False


class Buffer:
    """Memory on the GPU."""

    def __init__(self, context: Context, size: int, *, zeros: bool = False) -> None:
        _call("cuMemAlloc_v2", byref(start := c_void_p()), c_size_t(max(size, 1)))
        self.address, self.size = start.value or 0, size
        context.release_with(self, "cuMemFree_v2", start)
        if zeros:
            _call("cuMemsetD8_v2", start, 0, c_size_t(size))

    @staticmethod
    def of(context: Context, array: Array) -> "Buffer":
        buffer = Buffer(context, (array := np.ascontiguousarray(array)).nbytes)
        _call("cuMemcpyHtoD_v2", c_void_p(buffer.address), array.ctypes, c_size_t(array.nbytes))
        return buffer


def fetch(address: int, shape: Sequence[int], dtype: str) -> Array:
    """Waits for all that is queued."""
    array = np.empty(shape, dtype)
    _call("cuMemcpyDtoH_v2", array.ctypes, c_void_p(address), c_size_t(array.nbytes))
    return array


def pinned(context: Context, size: int) -> Array:
    """Bytes of the host's, with which a copy can be queued like a kernel."""
    _call("cuMemAllocHost_v2", byref(start := c_void_p()), c_size_t(size))
    memory = (ctypes.c_uint8 * size).from_address(start.value or 0)
    context.release_with(memory, "cuMemFreeHost", start)
    return np.ctypeslib.as_array(memory)


def queue_upload(address: int, array: Array) -> None:
    _call("cuMemcpyHtoDAsync_v2", c_void_p(address), array.ctypes, c_size_t(array.nbytes), None)


def queue_download(array: Array, address: int) -> None:
    _call("cuMemcpyDtoHAsync_v2", array.ctypes, c_void_p(address), c_size_t(array.nbytes), None)


class Event:
    def __init__(self, context: Context) -> None:
        _call("cuEventCreate", byref(handle := c_void_p()), _BLOCKING_WITHOUT_TIMING)
        self._handle = handle
        context.release_with(self, "cuEventDestroy_v2", handle)

    def queue(self) -> None:
        _call("cuEventRecord", self._handle, None)

    def wait(self) -> None:
        """Other threads run meanwhile."""
        _call("cuEventSynchronize", self._handle)


def load(image: bytes, name: str, shared_bytes: int) -> int:
    """A compiled kernel, which stays for the life of the process."""
    _call("cuModuleLoadData", byref(module := c_void_p()), image)
    _call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
    _call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, shared_bytes)
    return function.value or 0


def launch(function: int, programs: int, threads: int, shared: int, cells: Sequence[int]) -> None:
    """A kernel reads a smaller number from a cell's low half."""
    start = ctypes.addressof(values := (c_int64 * len(cells))(*cells))
    arguments = (c_void_p * len(values))(*range(start, start + 8 * len(values), 8))
    sizes = programs, 1, 1, threads, 1, 1, shared
    _call("cuLaunchKernel", c_void_p(function), *sizes, None, arguments, None)
