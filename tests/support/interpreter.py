"""A GPU made of this machine's memory and Triton's interpreter.

Only the driver, the compiler and the provider are replaced, so the graphs, the launcher in C and
the kernels are those of a real one. It runs one program at a time, and so shows no races.

    python -m tests.support.interpreter score FILE --model MODEL --device cuda
"""

import ctypes
import os
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.onnx import cuda_provider as provider

CUTS = False
"""Whether a product cuts its sums toward zero after each 16 terms, about as tensor cores do."""

_GUARD, _POISON = 4096, 0xFF  # Which is NaN in every float, and -1 in every integer.
_ATTRIBUTES = {16: 3, 75: 9, 76: 0, 97: 227 << 10}  # An H100 with three processors.
_VARIANTS = [None]  # A kernel's handle is its place here.
_INT, _POINTER = ctypes.c_int, ctypes.c_void_p


class Memory:
    """Each allocation starts as poison, and lies in more. While it is `strict`, a kernel may touch
    nothing else, not even the tensors of ONNX Runtime."""

    def __init__(self):
        self.blocks, self.strict = {}, False

    def allocate(self, size):
        whole = np.empty(size + 2 * _GUARD, np.uint8)
        whole[: _GUARD + min(size, 1 << 22)] = whole[-_GUARD:] = _POISON
        start = whole.ctypes.data + _GUARD - whole.ctypes.data % 256
        self.blocks[start] = whole, start + size
        return start

    def check(self, addresses, size):
        if self.strict and addresses.size:
            blocks = self.blocks.copy()  # The collector may free one at any allocation.
            starts, ends = np.array(sorted((x, end) for x, (_, end) in blocks.items())).T
            owners = starts.searchsorted(addresses := addresses.astype(np.int64), "right") - 1
            assert ((owners >= 0) & (addresses + size <= ends[owners])).all(), "outside a tensor"


memory, copies = Memory(), []  # Those that the launcher has asked for.


def _value(argument):
    return getattr(argument, "value", None) or getattr(argument, "data", None) or 0


def _launch(function, programs, _y, _z, threads, _b, _c, shared, stream, arguments, extra):
    try:
        cells = ctypes.cast(arguments, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
        _run(_VARIANTS[function], programs, cells)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


class Driver:
    """The functions of libcuda that we call. Those that are not here have nothing to do."""

    cuLaunchKernel = ctypes.CFUNCTYPE(_INT, _POINTER, *[_INT] * 7, *[_POINTER] * 3)(_launch)
    cuMemcpyDtoDAsync_v2 = ctypes.CFUNCTYPE(_INT, _POINTER, _POINTER, ctypes.c_size_t, _POINTER)(
        lambda *arguments: copies.append(ctypes.memmove(*arguments[:3])) or 0
    )

    def __getattr__(self, name):
        def call(*arguments):
            if name.startswith("cuMemAlloc"):
                try:
                    arguments[0]._obj.value = memory.allocate(arguments[1].value)
                except MemoryError:
                    return 2
            elif name.startswith("cuMemFree"):
                del memory.blocks[arguments[0].value]
            elif name.startswith("cuMemcpy"):
                ctypes.memmove(*map(_value, arguments[:3]))
            elif name.startswith("cuMemset"):
                ctypes.memset(arguments[0], arguments[1], arguments[2].value)
            elif name == "cuDeviceGetAttribute":
                arguments[0]._obj.value = _ATTRIBUTES[arguments[1]]
            elif name == "cuMemGetInfo_v2":
                arguments[0]._obj.value = 1 << 28
            elif name == "cuModuleLoadData":
                arguments[0]._obj.value = int(arguments[1])
            elif name == "cuModuleGetFunction":
                arguments[0]._obj.value = arguments[1].value
            return 0

        return call


library = Driver()


_STREAM = threading.Lock()  # The kernels of all threads run one after another.


def _compile(variant, capability):
    from logitree_nodes.backends.cuda.compiler import Binary

    _VARIANTS.append(variant)
    return Binary(variant.kernel.__name__, b"%d" % (len(_VARIANTS) - 1), 0, 0, 0)


def _run(variant, programs, cells):
    """The last program goes first, so that none can rely on one before it."""
    triton, arguments = _triton(), dict(variant.constants)
    for at, (name, kind) in enumerate(variant.types):
        kind, _, multiple = kind.partition(":")
        assert cells[at][0] % int(multiple or 1) == 0, f"{name} is not aligned"
        dtype, cell = triton.language.str_to_ty(kind, None), np.array([cells[at][0]])
        data = cell.view({"fp32": np.float32, "i32": np.int32}.get(kind, np.uint64))[:1]
        arguments[name] = triton.language.tensor(triton.handle(data, dtype), dtype)
    with _STREAM, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        triton.builder.set_grid_dim(programs, 1, 1)
        for program in reversed(range(programs)):
            triton.builder.set_grid_idx(program, 0, 0)
            variant.kernel.rewrite()(**arguments)


@cache
def _triton():
    """Teaches the interpreter bfloat16, sums through descriptors, and a GPU's maximum of NaN."""
    if not find_spec("triton"):
        pytest.skip("Triton is for Linux")
    assert "triton" not in sys.modules, "it decides at its import whether it interprets"
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    del os.environ["TRITON_INTERPRET"]  # Other processes may want to compile.
    sys.modules["triton"].knobs.runtime.__dict__["interpret"] = True
    handle, plain = interpreter.TensorHandle, interpreter.InterpreterBuilder

    def numbers(x):
        return x.data.view(ml_dtypes.bfloat16) if x.dtype.scalar == tl.bfloat16 else x.data

    def window(descriptor, offsets):
        """The part of a tile that lies within its tensor."""
        descriptor.validate()
        element = descriptor.base.get_element_ty()
        dtype = interpreter._get_np_dtype(element)
        (top, side), (rows, width), (stride, _) = (
            [int(x.data.item()) for x in each]
            for each in (offsets, descriptor.shape, descriptor.strides)
        )
        shape = np.clip([rows - top, width - side], 0, descriptor.block_shape).tolist()
        if not all(shape):
            return np.empty(shape, dtype), element
        start = int(descriptor.base.data.item()) + (top * stride + side) * dtype.itemsize
        size = ((shape[0] - 1) * stride + shape[1]) * dtype.itemsize
        memory.check(np.array([start]), size)
        span = (ctypes.c_uint8 * size).from_address(start)
        return np.ndarray(shape, dtype, span, 0, (stride * dtype.itemsize, dtype.itemsize)), element

    class Builder(plain):
        def cast_impl(self, source, kind):
            if kind.scalar == tl.bfloat16:
                return handle(numbers(source).astype(ml_dtypes.bfloat16).view("u2"), tl.bfloat16)
            return handle(numbers(source).astype(interpreter._get_np_dtype(kind)), kind.scalar)

        def create_fp_to_fp(self, source, kind, rounding):
            return self.cast_impl(source, kind)

        def create_dot(self, a, b, sums, *_):
            """In doubles, so that BLAS's order, which follows the tile, changes no bit."""
            left, right, total = numbers(a).astype(float), numbers(b).astype(float), sums.data
            step = 16 if CUTS else len(right)
            for at in range(0, len(right), step):
                total = left[:, at : at + step] @ right[at : at + step] + total
                if CUTS:
                    total.view(np.uint64)[:] &= ~np.uint64((1 << 29) - 1)
            return handle(total.astype(np.float32), tl.float32)

        def create_splat(self, kind, scalar):
            """It forgets that a comparison gave a flag."""
            return handle(np.full(kind.shape, scalar.data[0]), kind.scalar)

        def create_maxnumf(self, a, b):
            return self.binary_op(a, b, np.fmax)

        def create_masked_load(self, pointers, mask, *others):
            memory.check(
                pointers.data[mask.data], pointers.get_element_ty().primitive_bitwidth // 8
            )
            return plain.create_masked_load(self, pointers, mask, *others)

        def create_masked_store(self, pointers, value, mask, *others):
            memory.check(pointers.data[mask.data], value.data.itemsize)
            return plain.create_masked_store(self, pointers, value, mask, *others)

        def create_descriptor_load(self, descriptor, offsets, *_):
            inside, element = window(descriptor, offsets)
            tile = np.zeros(descriptor.block_shape, inside.dtype)
            tile[: inside.shape[0], : inside.shape[1]] = inside
            return handle(tile, element)

        def create_descriptor_store(self, descriptor, value, offsets):
            inside, _ = window(descriptor, offsets)
            inside[:] = value.data[: inside.shape[0], : inside.shape[1]]

        def create_descriptor_reduce(self, kind, descriptor, value, offsets):
            inside, _ = window(descriptor, offsets)
            inside += value.data[: inside.shape[0], : inside.shape[1]]

    interpreter.interpreter_builder.__class__ = Builder
    # These only cost time: it looks for overflows that it never reports, works out each type
    # anew, and patches the language again at each call of a function.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    interpreter._get_np_dtype = _by_scalar(interpreter._get_np_dtype)
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: None
    return SimpleNamespace(language=tl, handle=handle, builder=interpreter.interpreter_builder)


def _by_scalar(lookup):
    known = cache(lookup)
    return lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else known(kind.scalar)


def _on_the_host(bind):
    return lambda self, name, _="cpu", *rest, **named: bind(self, name, "cpu", *rest, **named)


@contextmanager
def installed():
    """`--device cuda` then means this."""
    _triton()
    driver.library = lambda: library  # For good, since memory is freed whenever it is dropped.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("logitree_nodes.backends.cuda.compiler.compile_kernel", _compile)
        patch.setattr(provider, "PROVIDER", "CPUExecutionProvider")
        patch.setattr(provider, "options", lambda *_, **__: {})
        patch.setattr(provider, "load", lambda: None)
        for name in "bind_input", "bind_output":
            patch.setattr(ort.IOBinding, name, _on_the_host(getattr(ort.IOBinding, name)))
        yield


if __name__ == "__main__":
    from logitree_cli.main import main

    with installed():
        sys.exit(main())
