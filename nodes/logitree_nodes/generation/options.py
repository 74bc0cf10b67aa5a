"""A generation's options, which may come as tensors or as the request's parameters."""

import re
import sys
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from logitree_nodes.runtime.generation_config import Penalty
from logitree_nodes.runtime.node import InputError, Request
from logitree_nodes.scoring.rules import MAX_TOP_K
from logitree_nodes.tensors.rows import decode_text

_FINITE = sys.float_info.max
_HOST_PARAMETERS = re.compile(
    r"binary_data_output|priority|timeout|sequence_(id|start|end)|triton_.*"
)

_Count = Annotated[int, Meta(ge=0)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
_Bias = dict[int, Annotated[float, Meta(ge=-1e30, le=1e30)]]

_RULES = {
    "max_tokens": "an integer, 0 or more",
    "temperature": "a finite number, 0 or more",
    "top_p": "a number from 0 to 1",
    "top_k": "an integer, 0 or more",
    "repetition_penalty": "a number above 0 and up to a million, such as 1.1, or 1 for none",
    "seed": "an integer",
    "stop": "a string of 1 to 1024 characters, or a list of up to 256. This limit is fixed",
    "logit_bias": 'JSON from ids to numbers within ±1e30, such as {"464": -100}',
    "top_logprobs": f"an integer from 0 to {MAX_TOP_K}. This limit is fixed",
} | dict.fromkeys(("stream", "details", "add_bos", "cache"), "true or false")


class SamplingOptions(msgspec.Struct, frozen=True):
    text_input: bytes | None = None
    parts: bytes | None = None
    messages: bytes | None = None
    max_tokens: _Count = 20
    temperature: Annotated[float, Meta(ge=0, le=_FINITE)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: _Count = 0
    repetition_penalty: Penalty | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], Meta(max_length=256)] = []
    logit_bias: _Bias = {}
    stream: bool = False
    details: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_K)] = 0
    add_bos: bool | None = None
    cache: bool = True
    cache_salt: bytes = b""

    @property
    def prompt(self) -> dict[str, bytes]:
        forms = {"text_input": self.text_input, "parts": self.parts, "messages": self.messages}
        return {name: raw for name, raw in forms.items() if raw is not None}


def read_options(request: Request, vocabulary: int) -> SamplingOptions:
    fields: dict[str, Any] = {
        name: value.encode() if isinstance(value, str) else value
        for name, value in request.parameters.items()
        if not _HOST_PARAMETERS.fullmatch(name)
    }
    if unknown := fields.keys() - SamplingOptions.__struct_fields__:
        known = ", ".join(SamplingOptions.__struct_fields__)
        raise InputError(f"there is no parameter {min(unknown)[:100]!r}, only {known}")
    if twice := fields.keys() & request.inputs.keys():
        raise InputError(f"{min(twice)} is sent both as an input and as a parameter")
    for name, array in request.inputs.items():
        fields[name] = array.tolist() if name == "stop" else array.item()
    try:
        options = msgspec.convert(
            _decoded(fields), SamplingOptions, builtin_types=[bytes], str_keys=True
        )
    except msgspec.ValidationError as error:
        name, item = re.findall(r"\$\.(\w+)(\[\d+\])?", str(error))[-1]
        which = f"{name}{item} is refused: " if item else ""
        raise InputError(f"{which}{name} must be {_RULES.get(name, 'a string')}") from None
    if outside := [token for token in options.logit_bias if not 0 <= token < vocabulary]:
        raise InputError(f"logit_bias has the id {outside[0]}, outside [0, {vocabulary})")
    return options


def _decoded(fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(stops := fields.get("stop"), bytes | list):
        listed = [stops] if isinstance(stops, bytes) else stops
        fields["stop"] = [decode_text(stop, "stop") for stop in listed]
    if isinstance(bias := fields.get("logit_bias"), bytes):
        try:
            fields["logit_bias"] = msgspec.json.decode(decode_text(bias, "logit_bias"))
        except (msgspec.DecodeError, RecursionError):
            raise InputError('logit_bias must be JSON, such as {"464": -100}') from None
    return fields
