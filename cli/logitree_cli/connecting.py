"""The host that a command talks to: a model in this process, or a server."""

from argparse import Namespace

from logitree.core.errors import InvalidRequestError
from logitree.core.host import Host
from logitree.core.named import Named
from logitree.transport.remote import Transport
from logitree_cli.interrupts import ending_at_once
from logitree_cli.waiting import Waiting


def connect(model: str | None, arguments: Namespace) -> Host:
    if arguments.url is None:
        with ending_at_once():
            from logitree_cli import hosting  # Here, so that a command with a URL loads no server.
            from logitree_server.host.in_process import InProcess
        return InProcess(hosting.load(arguments, model))
    try:
        with ending_at_once():  # It imports its protocol.
            server = Transport(arguments.url, api_key=arguments.api_key, ca_cert=arguments.ca_cert)
        host = server if model is None else Named(server, model)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    return Waiting(host, arguments.url, arguments.timeout)
