"""KServe v2 over REST."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import logitree_nodes
from logitree.core.errors import NotFoundError
from logitree.core.offload import offload
from logitree_server.host.catalog import Catalog
from logitree_server.host.model import Model
from logitree_server.protocol import control, generate, metadata, rest_messages
from logitree_server.protocol.bodies import (
    decode_json,
    event_stream,
    json_response,
    limits_of,
    post,
    read_body,
    respond,
)


class _Control(msgspec.Struct, forbid_unknown_fields=True):
    ready: bool = False
    parameters: dict[str, Any] | None = None


_control_decoder = msgspec.json.Decoder(_Control)


def kserve_routes(catalog: Catalog) -> list[Route]:
    def find(request: Request) -> Model:
        return catalog.find(request.path_params["name"], request.path_params.get("version", ""))

    async def server(_: Request) -> Response:
        return json_response(metadata.server_metadata())

    async def live(_: Request) -> Response:
        return json_response({"live": catalog.live}, 200 if catalog.live else 503)

    async def ready(_: Request) -> Response:
        is_ready = await catalog.ready()
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def model_metadata(request: Request) -> Response:
        return json_response(metadata.model_metadata(find(request)))

    async def model_ready(request: Request) -> Response:
        try:
            name, is_ready = find(request).name, await catalog.ready()
        except NotFoundError:  # This route needs no key, so it must not say which there are.
            raise NotFoundError("unknown model, or unknown version") from None
        return json_response({"name": name, "ready": is_ready}, 200 if is_ready else 503)

    async def model_config(request: Request) -> Response:
        return json_response(_plain(find(request).config))

    async def statistics(request: Request) -> Response:
        name, version = (request.path_params.get(key, "") for key in ("name", "version"))
        return json_response(_plain(await metadata.statistics(catalog, name, version)))

    async def infer(request: Request, body: bytes) -> Response:
        model, json_length = find(request), request.headers.get(rest_messages.JSON_LENGTH_HEADER)
        message, inputs = await offload(
            len(body), lambda: rest_messages.decode(body, json_length, limits_of(request))
        )
        wanted = [output.name for output in message.outputs]
        outputs = await model.infer(logitree_nodes.Request(inputs, message.parameters, wanted))
        size = sum(array.size for array in outputs.values())
        reply = await offload(size, lambda: rest_messages.encode(model, message, outputs))
        return await respond(request, *reply)

    async def generation(request: Request, body: bytes) -> Response:
        model, stream = find(request), request.scope["path"].endswith("_stream")
        call, head = await offload(
            len(body), lambda: generate.decode(model, body, limits_of(request), stream=stream)
        )
        if not stream:
            return await respond(request, generate.encode(head, await model.infer(call)))
        responses = model.stream(call)
        first, _ = await anext(responses)  # A refusal gets its status.
        return event_stream(generate.events(head, first, responses))

    paths = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
    routes = [  # They are tried in turn.
        *(post(f"{path}/infer", infer) for path in paths),
        Route("/v2", server),
        Route("/v2/", server),
        Route("/health", ready),
        Route("/v2/health/live", live),
        Route("/v2/health/ready", ready),
        Route("/v2/models/stats", statistics),
        *_control_routes(catalog),
    ]
    for path in paths:
        routes += [
            Route(path, model_metadata),
            Route(f"{path}/ready", model_ready),
            Route(f"{path}/config", model_config),
            Route(f"{path}/stats", statistics),
            post(f"{path}/generate", generation),
            post(f"{path}/generate_stream", generation),
        ]
    return routes


def _control_routes(catalog: Catalog) -> list[Route]:
    async def read(request: Request) -> _Control:
        body = (await read_body(request)).strip() or b"{}"
        return await offload(
            len(body), lambda: decode_json(body, _control_decoder, limits_of(request))
        )

    async def index(request: Request) -> Response:
        return json_response(await control.index(catalog, ready=(await read(request)).ready))

    async def load(request: Request) -> Response:
        parameters = (await read(request)).parameters or {}
        await control.load(catalog, request.path_params["name"], parameters)
        return Response()

    async def unload(request: Request) -> Response:
        parameters = (await read(request)).parameters or {}
        await control.unload(catalog, request.path_params["name"], parameters)
        return Response()

    return [
        Route("/v2/repository/index", index, methods=["POST"]),
        Route("/v2/repository/models/{name}/load", load, methods=["POST"]),
        Route("/v2/repository/models/{name}/unload", unload, methods=["POST"]),
    ]


def _plain(message: Any) -> dict[str, Any]:
    """As Triton writes a message. protobuf's own JSON would make strings of 64-bit integers."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            item = field.message_type.fields_by_name["value"]
            fields[field.name] = {key: _plain_value(item, value[key]) for key in value}
        elif isinstance(value, str | int | float) or hasattr(value, "ListFields"):
            fields[field.name] = _plain_value(field, value)
        else:
            fields[field.name] = [_plain_value(field, item) for item in value]
    return fields


def _plain_value(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return _plain(value) if field.message_type else value
