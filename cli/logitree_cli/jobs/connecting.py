"""The host that a command talks to: a model in this process, or a server."""

import os
from collections.abc import Sequence

from logitree.core.errors import InvalidRequestError
from logitree.core.host import Host, Tensors
from logitree.core.named import Named
from logitree.core.routes.divergence import against
from logitree.transport.remote import Transport
from logitree_cli.interrupts import ending_at_once
from logitree_cli.jobs.waiting import Waiting
from logitree_cli.options import JobOptions

_OTHER = "against"


class Against:
    """A host whose calls for a divergence name the other model."""

    def __init__(self, host: Host, options: JobOptions) -> None:
        self.stream, self.close = host.stream, host.close
        self.name = os.fsencode(str(options.against)).decode(errors="replace")
        self._infer = against(host.infer, _OTHER if options.url is None else str(options.against))

    async def infer(self, model: str, inputs: Tensors, outputs: Sequence[str], **_: int) -> Tensors:
        return await self._infer(model, inputs, outputs)


def models_of(options: JobOptions) -> str | dict[str, str]:
    """Those to load in this process."""
    model = str(options.model)
    return model if options.against is None else {"model": model, _OTHER: options.against}


def connect(options: JobOptions) -> Host:
    if options.url is None:
        with ending_at_once():
            from logitree_server.host import launch  # Here, since a run with a URL needs no server.
            from logitree_server.host.in_process import InProcess
        return InProcess(launch.load(options.model_options, models_of(options)))
    try:
        with ending_at_once():  # It imports its protocol.
            server = Transport(options.url, api_key=options.api_key, ca_cert=options.ca_cert)
        host = server if options.model is None else Named(server, options.model)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    return Waiting(host, options.url, options.timeout)
