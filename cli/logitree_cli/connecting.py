"""The host that a command talks to: a model in this process, or a server."""

from argparse import Namespace

from logitree.core.errors import InvalidRequestError
from logitree.core.host import Host
from logitree.transport.remote import Transport


def connect(model: str | None, arguments: Namespace) -> Host:
    if model is not None:
        from logitree_cli import hosting  # Here, so that a command with a URL loads no server.
        from logitree_server.host.in_process import InProcess

        return InProcess(hosting.load(arguments, model))
    try:
        return Transport(arguments.url, api_key=arguments.api_key, ca_cert=arguments.ca_cert)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
