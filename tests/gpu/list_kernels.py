"""Writes cuda_kernels.json: the operators and types that ONNX Runtime's CUDA provider has.

It reads the registry from which ONNX Runtime generates its docs/OperatorKernels.md. Run it with
onnxruntime-gpu after an upgrade. It needs no GPU, but the CUDA and TensorRT libraries must load.
"""

import json
from pathlib import Path

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

OPSET = 23

operators = {}
for kernel in get_all_opkernel_def():
    first, last = kernel.version_range
    if kernel.provider == "CUDAExecutionProvider" and not kernel.domain and first <= OPSET <= last:
        types = {name: " ".join(sorted(kinds)) for name, kinds in kernel.type_constraints.items()}
        operators.setdefault(kernel.op_name, []).append(dict(sorted(types.items())))

lines = [
    f"{json.dumps(name)}: {json.dumps(sorted(kernels, key=str))}"
    for name, kernels in sorted(operators.items())
]
head = f'{{"onnxruntime": "{onnxruntime.__version__}", "opset": {OPSET}, "operators": {{\n'
Path(__file__).with_name("cuda_kernels.json").write_text(head + ",\n".join(lines) + "\n}}\n")
