import argparse

from sglang_hspark.cli.arguments import DEFAULT, between, path
from sglang_hspark.drafters.known import SMALL_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Start a server, and write traces of its greedy answers to a file of requests.

    Any other flag goes to the server."""
    parser.add_argument("requests", type=path, metavar="REQUESTS", help="one JSON request a line")
    parser.add_argument("--output", "-o", type=path, metavar="TRACES", required=True)
    parser.add_argument("--model-path", default=SMALL_MODEL, help="the model" + DEFAULT)
    parser.add_argument(
        "--max-tokens",
        type=between(1, 2**20),
        default=1024,
        metavar="N",
        help="for a request that gives none" + DEFAULT,
    )
    parser.set_defaults(server_flags=[])
