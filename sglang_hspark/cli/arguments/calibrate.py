import argparse

from sglang_hspark.cli.arguments import DEFAULT, path
from sglang_hspark.drafters.known import SMALL_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Fit the chance that a copied token is accepted, and write it to a file for the server.

    A .jsonl file holds traces, or requests with a `reference`. Any other is plain text."""
    parser.add_argument("files", nargs="+", type=path, metavar="FILE", help="what to fit on")
    parser.add_argument("--output", "-o", type=path, metavar="JSON", required=True)
    parser.add_argument(
        "--check",
        nargs="+",
        action="extend",
        default=[],
        type=path,
        metavar="FILE",
        help="report the calibration on these too, without fitting on them",
    )
    parser.add_argument(
        "--tokenizer", default=SMALL_MODEL, metavar="MODEL", help="for text" + DEFAULT
    )
    parser.add_argument("--json", action="store_true", help="print the report as an object")
