"""`logitree serve`"""

from argparse import Namespace

import uvloop

from logitree_cli import hosting
from logitree_cli.arguments import DEFAULT_MODEL
from logitree_server.server import Ports, serve

_EXAMPLE = '{"requests": [{"prompt": "The capital of France is", "continuation": " Paris"}]}'


def run(arguments: Namespace) -> None:
    ports = Ports.bind(arguments.host, arguments.http_port, arguments.grpc_port)
    folder = arguments.model_repository
    model = arguments.model or (None if folder else DEFAULT_MODEL)
    repository = hosting.load(arguments, model, folder)

    def announce(http: str, grpc: str) -> None:
        example = f"http://{http}/v2/health/ready"
        if "score_text" in repository.models:
            example = (
                f"http://{http}/score/text -H 'Content-Type: application/json' -d '{_EXAMPLE}'"
            )
        print(f"Serving {model or folder} at http://{http} and grpc://{grpc}. Try:\n")
        print(f"curl {example}\n", flush=True)

    with repository:
        uvloop.run(serve(repository, ports, announce))
