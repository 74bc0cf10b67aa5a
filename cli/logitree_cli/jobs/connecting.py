"""The host that a command talks to: a model in this process, or a server."""

from logitree.core.errors import InvalidRequestError
from logitree.core.host import Host
from logitree.core.named import Named
from logitree.transport.remote import Transport
from logitree_cli.interrupts import ending_at_once
from logitree_cli.jobs.waiting import Waiting
from logitree_cli.options import JobOptions


def connect(options: JobOptions) -> Host:
    if options.url is None:
        with ending_at_once():
            from logitree_server.host import launch  # Here, since a run with a URL needs no server.
            from logitree_server.host.in_process import InProcess
        return InProcess(launch.load(options.model_options, options.model))
    try:
        with ending_at_once():  # It imports its protocol.
            server = Transport(options.url, api_key=options.api_key, ca_cert=options.ca_cert)
        host = server if options.model is None else Named(server, options.model)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    return Waiting(host, options.url, options.timeout)
