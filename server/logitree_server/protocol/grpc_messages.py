"""The inference request and response of KServe v2 gRPC."""

import math
from typing import Any

from tritonclient.grpc import service_pb2

from logitree.core.errors import MOST_GRPC_BYTES, InvalidRequestError, TooLargeError
from logitree_nodes import Request, Tensors
from logitree_server.host.datatypes import DATATYPES
from logitree_server.protocol import tensors
from logitree_server.settings import Limits

BULK = 64
"""So many raw numbers take no longer to copy than one value takes to convert."""

_CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
}
_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def values_in(message: Any) -> int:
    """About how much work it is to read."""
    if not message.raw_input_contents:
        return int(message.ByteSize())
    sizes = ((math.prod(x.shape[:32]), x.datatype == "BYTES") for x in message.inputs)
    return sum(abs(size) // (1 if is_text else BULK) + 1 for size, is_text in sizes)


def decode(message: Any, limits: Limits) -> Request:
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise InvalidRequestError(f"{len(message.inputs)} inputs, but {len(raw)} raw contents")
    for tensor in (*message.inputs, *message.outputs):
        tensors.refuse_extensions(tensor.parameters)
    inputs: Tensors = {}
    for at, tensor in enumerate(message.inputs):
        name, datatype, shape = tensor.name, tensor.datatype, list(tensor.shape)
        with tensors.reading_input(inputs, name, datatype, shape, limits):
            typed = {field.name: values for field, values in tensor.contents.ListFields()}
            if raw and typed:
                raise InvalidRequestError("it has typed contents, in a request with raw contents")
            if stray := typed.keys() - {_CONTENTS.get(datatype)}:
                raise InvalidRequestError(f"{datatype} cannot be sent in {min(stray)}")
            if raw:
                inputs[name] = tensors.from_raw(raw[at], datatype, shape)
            else:
                values = next(iter(typed.values()), ())
                inputs[name] = tensors.from_values(values, datatype, shape)
    parameters = {
        name: value
        for name, choice in message.parameters.items()
        for _, value in choice.ListFields()
    }
    return Request(inputs, parameters, [output.name for output in message.outputs])


def encode(outputs: Tensors, response: Any) -> Any:
    size = 0
    for name, array in outputs.items():
        if (size := size + len(raw := tensors.to_raw(array))) > MOST_GRPC_BYTES:
            raise TooLargeError(
                "the reply is over gRPC's fixed limit of 2 GiB: ask for fewer rows or outputs"
            )
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(raw)
    return response


def encode_request(model: str, request: Request) -> Any:
    """For the gateway, as is `decode_response`."""
    message = service_pb2.ModelInferRequest(model_name=model)
    for name, array in request.inputs.items():
        message.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        message.raw_input_contents.append(tensors.to_raw(array))
    for name in request.outputs:
        message.outputs.add(name=name)
    for name, value in request.parameters.items():
        if name != "binary_data_output" and not name.startswith("triton_"):  # About our own reply.
            try:
                setattr(message.parameters[name], _PARAMETERS[type(value)], value)
            except ValueError:
                raise InvalidRequestError(f"parameter {name[:100]!r} is over 64 bits") from None
    return message


def decode_response(message: Any) -> Tensors:
    return {
        tensor.name: tensors.from_raw(raw, tensor.datatype, list(tensor.shape))
        for tensor, raw in zip(message.outputs, message.raw_output_contents, strict=True)
    }
