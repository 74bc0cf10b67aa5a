"""The generate extension: a model's tensors as the plain fields of JSON objects."""

import reprlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np

from logitree.core.errors import InvalidRequestError, LogitreeError
from logitree_nodes import Request, Tensors
from logitree_nodes.runtime.arrays import Array
from logitree_server.host.model import Model
from logitree_server.host.tensor_spec import TensorSpec
from logitree_server.protocol import tensors
from logitree_server.protocol.bodies import decode_json, event
from logitree_server.settings import Limits

_JSON_INPUTS = "parts", "messages"  # Whose lists are JSON text too.

_decoder = msgspec.json.Decoder(dict[str, Any])


def decode(
    model: Model, body: bytes, limits: Limits, *, stream: bool
) -> tuple[Request, dict[str, Any]]:
    """The request, and the fields that every response to it starts with.

    A field, at the top or under `parameters`, is the input of its name, or else a parameter.
    """
    fields = decode_json(body, _decoder, limits)
    if not isinstance(nested := fields.pop("parameters", None) or {}, dict):
        raise InvalidRequestError("parameters must be an object")
    if twice := fields.keys() & nested.keys():
        raise InvalidRequestError(f"{min(twice)[:100]!r} is sent twice")
    fields = {name: value for name, value in (fields | nested).items() if value is not None}
    head = {"id": fields.pop("id")} if "id" in fields else {}
    if stream and model.decoupled and "stream" in model.inputs:
        fields.setdefault("stream", True)
    inputs, parameters = Tensors(), {}
    for name, value in fields.items():
        if spec := model.inputs.get(name):
            shape = [len(value)] if isinstance(value, list) else []
            with tensors.reading_input(inputs, name, spec.datatype, shape, limits):
                inputs[name] = _tensor(spec, value, is_json=name in _JSON_INPUTS)
        elif isinstance(value, str | int | float):
            parameters[name] = value
        else:
            raise InvalidRequestError(f"model {model.name!r} has no input {reprlib.repr(name)}")
    head |= {"model_name": model.name, "model_version": model.version}
    return Request(inputs, parameters), head


def encode(head: dict[str, Any], outputs: Tensors) -> bytes:
    fields = dict(head)
    for name, array in outputs.items():
        values = tensors.to_json(array)
        fields[name] = values[0] if len(values) == 1 else values
    if isinstance(details := fields.get("details"), str) and details.startswith("{"):
        fields["details"] = msgspec.json.decode(details)  # KServe specifies an object.
    return msgspec.json.encode(fields)


async def events(
    head: dict[str, Any], first: Tensors, rest: AsyncGenerator[tuple[Tensors, bool], None]
) -> AsyncIterator[bytes]:
    """Server-sent events. By now the status is sent, so a failure is an event too."""
    async with aclosing(rest):
        try:
            yield event(encode(head, first))
            async for outputs, _ in rest:
                yield event(encode(head, outputs))
        except LogitreeError as error:
            yield event(msgspec.json.encode({"error": str(error)}))


def _tensor(spec: TensorSpec, value: Any, *, is_json: bool) -> Array:
    """A list fills the last dimension. An object is sent on as its JSON text."""
    if isinstance(value, dict | list if is_json else dict) and spec.datatype == "BYTES":
        value = msgspec.json.encode(value).decode()
    values = value if isinstance(value, list) else [value]
    array = tensors.from_json(values, spec.datatype, [len(values)])
    return np.expand_dims(array, tuple(range(len(spec.shape) - 1)))
