"""The flags of the commands that put servers behind something else."""

from argparse import ArgumentParser


def add_gateway_options(parser: ArgumentParser) -> None:
    parser.add_argument("--upstream", required=True, metavar="HOST:PORT", help="Triton's gRPC port")


def add_compose_options(parser: ArgumentParser) -> None:
    parser.add_argument("--gpus", required=True, metavar="N,N,...", help="a replica runs on each")
