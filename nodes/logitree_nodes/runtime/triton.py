"""The one adapter between a node and Triton's Python backend."""

import json
import re
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from logitree_nodes.runtime.node import (
    BusyError,
    InputError,
    ModelError,
    Node,
    Reply,
    Request,
    Setup,
    Tensors,
    TensorTooLargeError,
    offer,
)
from logitree_nodes.runtime.runner import Runner
from logitree_nodes.runtime.sequences import Sequences
from logitree_nodes.runtime.sharing import Share, SharedByProcesses

# Triton 2.51 tells a node that whatever call of its has failed did so with INTERNAL.
_OUR_ERROR = re.compile(
    r"(?s)(?:in ensemble '[^']*', )*(?:(request \d+: .*)|the server is busy: (.*))"
)
# Triton's own environment need not have protobuf.
_PARAMETER = re.compile(r'key:\s*"(\w+)"[\s,]*value:?\s*{\s*string_value:\s*"([^"]*)"')
_STEP = re.compile(r'model_name:\s*"([^"]*)"')


class TritonModel:
    """What Triton calls. The embedded host reads `node_class`, and calls the node itself."""

    node_class: ClassVar[type[Node]]

    def initialize(self, args: dict[str, str]) -> None:
        import triton_python_backend_utils  # Only Triton's own interpreter has it.

        self._backend = triton_python_backend_utils
        self._check_numpy()
        config = json.loads(args["model_config"])
        parameters = {name: v["string_value"] for name, v in config.get("parameters", {}).items()}
        folder = Path(args["model_repository"], args["model_version"])
        share = _share(folder.parent) if "cache_mb" in parameters else Share()
        others = partial(_setup_of, folder.parents[1])
        self._node = self.node_class(
            Setup(folder, parameters, self._call, share=share, of_node=others)
        )
        self._runner = self._sequences = None
        if config.get("model_transaction_policy", {}).get("decoupled"):
            self._runner = Runner(self._node, config["name"])
        if batching := config.get("sequence_batching"):
            # Triton keeps the limits, but never tells of an expiry. This only frees their state.
            self._sequences = Sequences(2 * int(batching["max_sequence_idle_microseconds"]) / 1e6)

    def execute(self, requests: list[Any]) -> list[Any] | None:
        if self._runner:
            for request in requests:
                self._runner.put(self._read(request), self._streaming_reply(request))
            return None
        replies = [Reply() for _ in requests]
        for request, reply in zip(requests, replies, strict=True):
            try:
                offer(self._node, self._read(request), reply)
            except InputError as error:
                reply.fail(error)
        while self._node.step():
            pass
        return [
            self._last_response(request.requested_output_names(), reply)
            for request, reply in zip(requests, replies, strict=True)
        ]

    def finalize(self) -> None:
        if self._runner:
            self._runner.close()

    def _read(self, request: Any) -> Request:
        backend, flags, sequence = self._backend, request.flags(), None
        if self._sequences:
            sequence = self._sequences.enter(
                request.correlation_id(),
                start=bool(flags & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
                end=bool(flags & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            )
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        parameters = json.loads(request.parameters())
        return Request(inputs, parameters, request.requested_output_names(), sequence)

    def _streaming_reply(self, request: Any) -> Reply:
        sender, names = request.get_response_sender(), request.requested_output_names()
        final = self._backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        reply = Reply(lambda part: sender.send(self._response(names, part)), sender.is_cancelled)
        reply.add_done_callback(lambda _: sender.send(self._last_response(names, reply), final))
        return reply

    def _call(self, model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        response = self._backend.InferenceRequest(
            model_name=model, inputs=self._tensors(inputs), requested_output_names=list(outputs)
        ).exec()
        if response.has_error():
            error, codes = response.error(), self._backend.TritonError
            kinds = {codes.INVALID_ARG: InputError, codes.UNAVAILABLE: BusyError}
            if own := _OUR_ERROR.fullmatch(error.message()):
                raise InputError(own[1]) if own[1] else BusyError(own[2])
            raise kinds.get(error.code(), RuntimeError)(error.message())
        # Copied, since they lie in shared memory that is given back with the response.
        return {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}

    def _tensors(self, arrays: Tensors) -> list[Any]:
        return [self._backend.Tensor(name, np.ascontiguousarray(x)) for name, x in arrays.items()]

    def _response(self, names: Sequence[str], outputs: Tensors) -> Any:
        wanted = {name: outputs[name] for name in names if name in outputs}
        return self._backend.InferenceResponse(output_tensors=self._tensors(wanted))

    def _last_response(self, names: Sequence[str], reply: Reply) -> Any:
        kind = self._backend.TritonError
        try:
            if not reply.cancelled():
                return self._response(names, reply.result(timeout=0))
            failure = kind("the request was cancelled", kind.CANCELLED)
        except InputError as error:
            if isinstance(error, TensorTooLargeError):
                error.name_model(self._node.setup.folder.parent.name)
            failure = kind(str(error), kind.INVALID_ARG)
        except BusyError as error:
            failure = kind(f"the server is busy: {error}", kind.UNAVAILABLE)
        except Exception as error:  # Left to Triton, it would fail every caller in the batch.
            # Not its message, which may quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            self._backend.Logger.log_error(frames + type(error).__name__)
            failure = kind(f"the node failed with {type(error).__name__}")
        return self._backend.InferenceResponse(error=failure)

    def _check_numpy(self) -> None:
        """A backend compiled for numpy 1 misreads numpy 2's arrays, and says nothing."""
        probe = np.arange(6, dtype=np.int64).reshape(2, 3)
        tensor = self._backend.Tensor("probe", probe)
        # DLPack shows the bytes that Triton would send, where `as_numpy` returns our own array.
        copy = self._backend.Tensor.from_dlpack("probe", tensor.to_dlpack()).as_numpy()
        if not np.array_equal(copy, probe):
            raise ModelError(
                f"this Triton's Python backend corrupts tensors under numpy {np.__version__}: "
                "install 'numpy<2' in its environment"
            )


def _setup_of(repository: Path, name: str) -> Setup | None:
    """Triton tells one model nothing of another, so this reads that one's folder."""
    if not (config := {x.parent.name: x for x in repository.glob("*/config.pbtxt")}.get(name)):
        return None
    if steps := _STEP.findall(text := config.read_text(errors="replace")):
        return _setup_of(repository, steps[0]) if len(steps) == 1 else None
    versions = (x.name for x in config.parent.iterdir() if x.name.isdecimal())
    return Setup(config.parent / max(versions, key=int), dict(_PARAMETER.findall(text)))


def _share(model: Path) -> Share:
    """Among the language models that its repository has for the same device, as it loads."""
    if model.name.rpartition(".")[2] != "logits":
        return Share()
    others = [
        *model.parent.glob("logits/config.pbtxt"),
        *model.parent.glob("*.logits/config.pbtxt"),
    ]
    found = {x.parent.name: dict(_PARAMETER.findall(x.read_text(errors="replace"))) for x in others}
    devices = {name: own.get("device") for name, own in found.items() if "cache_mb" in own}
    parts = sum(device == devices.get(model.name) for device in devices.values())
    return Share(SharedByProcesses(), parts) if parts > 1 else Share()


def triton_model(node_class: type[Node]) -> type[TritonModel]:
    """The class that a node's `model.py` assigns to `TritonPythonModel`."""
    return type("TritonPythonModel", (TritonModel,), {"node_class": node_class})
