import argparse

from sglang_hspark.cli.arguments import DEFAULT, path
from sglang_hspark.drafters.known import SMALL_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Start a server, and stream an edit and a chat answer, coloured by each token's source.

    Shows their speed. Any other flag goes to the server."""
    parser.add_argument("--file", type=path, help="edit this text file instead; it is only read")
    parser.add_argument("--instruction", metavar="TEXT", help="what to change in --file")
    parser.add_argument("--model-path", default=SMALL_MODEL, help="the model" + DEFAULT)
    parser.add_argument(
        "--compare", action="store_true", help="run plain decoding and the stock algorithm too"
    )
    parser.add_argument("--picture", type=path, metavar="SVG", help="draw the run in this file too")
    parser.set_defaults(server_flags=[])
