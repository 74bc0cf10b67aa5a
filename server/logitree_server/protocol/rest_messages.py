"""The inference request and response of KServe v2 REST, with the binary tensor extension."""

from typing import Any

import msgspec

from logitree.core.errors import InvalidRequestError
from logitree_nodes import Tensors
from logitree_server.host.datatypes import DATATYPES
from logitree_server.host.model import Model
from logitree_server.protocol import tensors
from logitree_server.protocol.bodies import decode_json
from logitree_server.settings import Limits

JSON_LENGTH_HEADER = "inference-header-content-length"

_NULL = msgspec.Raw(b"null")

_Parameters = dict[str, str | int | float | bool]


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: msgspec.Raw = _NULL
    parameters: _Parameters = {}


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = {}


class Message(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] = []
    id: str = ""
    parameters: _Parameters = {}


_decoder = msgspec.json.Decoder(Message)


def decode(body: bytes, json_length: str | None, limits: Limits) -> tuple[Message, Tensors]:
    """With a length, the body is that much JSON, and then the binary inputs in their order."""
    at = len(body) if json_length is None else _read_length(json_length, len(body))
    message = decode_json(body[:at], _decoder, limits)
    for parameters in [t.parameters for side in (message.inputs, message.outputs) for t in side]:
        tensors.refuse_extensions(parameters)
    inputs: Tensors = {}
    for tensor in message.inputs:
        with tensors.reading_input(inputs, tensor.name, tensor.datatype, tensor.shape, limits):
            size = tensor.parameters.get("binary_data_size")
            if (size is None) == (tensor.data == _NULL):
                raise InvalidRequestError("it needs either data or binary_data_size")
            if size is None:
                array = tensors.from_json_text(tensor.data, tensor.datatype, tensor.shape)
                inputs[tensor.name] = array
            elif type(size) is int and 0 <= size <= len(body) - at:
                raw, at = body[at : at + size], at + size
                inputs[tensor.name] = tensors.from_raw(raw, tensor.datatype, tensor.shape)
            else:
                raise InvalidRequestError(
                    f"binary_data_size must fit the {len(body) - at} bytes left"
                )
    if at != len(body):
        raise InvalidRequestError(f"{len(body) - at} bytes of the body belong to no input")
    return message, inputs


def encode(model: Model, message: Message, outputs: Tensors) -> tuple[bytes, dict[str, str]]:
    """The body, and the headers that it needs."""
    asked = {output.name: output.parameters for output in message.outputs}
    all_binary = message.parameters.get("binary_data_output", False)
    described, binary = [], []
    for name, array in outputs.items():
        tensor: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if asked.get(name, {}).get("binary_data", all_binary):
            binary.append(tensors.to_raw(array))
            tensor["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            tensor["data"] = tensors.to_json_text(array)
        described.append(tensor)
    response = {"model_name": model.name, "model_version": model.version, "outputs": described}
    head = msgspec.json.encode({"id": message.id} | response if message.id else response)
    if not binary:
        return head, {}
    headers = {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(head))}
    return b"".join([head, *binary]), headers


def _read_length(header: str, limit: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= limit):
        raise InvalidRequestError(f"Inference-Header-Content-Length must be from 0 to {limit}")
    return int(header)
