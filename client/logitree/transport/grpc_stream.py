"""One request on ModelStreamInfer, sent in a single step.

tritonclient writes it as a stream. If the server refuses the call meanwhile, as for a wrong key,
gRPC's asyncio client reports an internal error in place of that status.
"""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from logitree.core.errors import MOST_GRPC_BYTES, STREAM_STATUS, from_stream
from logitree.core.host import Tensors


def open_channel(address: str, secure: bool, ca_cert: str | Path | None) -> Any:
    options = [(f"grpc.max_{way}_message_length", MOST_GRPC_BYTES) for way in ("send", "receive")]
    if not secure:
        return grpc.aio.insecure_channel(address, options)
    trust = grpc.ssl_channel_credentials(Path(ca_cert).read_bytes() if ca_cert else None)
    return grpc.aio.secure_channel(address, trust, options)


async def infer_stream(
    channel: Any, model: str, inputs: Tensors, headers: dict[str, str]
) -> AsyncGenerator[Tensors, None]:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        is_text = array.dtype == object and array.size
        raw = serialize_byte_tensor(array).item() if is_text else array.tobytes()
        request.raw_input_contents.append(raw)
    method = channel.unary_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    metadata = (*headers.items(), (STREAM_STATUS, "true"))
    call = method(request.SerializeToString(), metadata=metadata)
    is_whole = False
    try:
        async for message in call:
            streamed = service_pb2.ModelStreamInferResponse.FromString(message)
            if streamed.error_message:
                raise from_stream(streamed.error_message)
            result = InferResult(response := streamed.infer_response)
            yield {output.name: result.as_numpy(output.name) for output in response.outputs}
            is_whole = response.parameters["triton_final_response"].bool_param
    except grpc.RpcError:
        if not is_whole:  # A server may die between its last response and its status.
            raise
    finally:
        call.cancel()
