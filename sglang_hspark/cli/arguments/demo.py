import argparse

from sglang_hspark.cli.arguments import DEFAULT
from sglang_hspark.drafters import SMALL_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Start a server, and stream an edit and a chat answer.

    Shows their speed. Any other flag goes to the server."""
    parser.add_argument("--model-path", default=SMALL_MODEL, help="the model" + DEFAULT)
    parser.add_argument("--compare", action="store_true", help="run plain decoding and DSPARK too")
    parser.set_defaults(server_flags=[])
