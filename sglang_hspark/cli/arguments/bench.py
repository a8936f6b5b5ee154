import argparse
import math
from typing import Any

from sglang_hspark.cli.arguments import DEFAULT, LARGEST_BATCH, between, path
from sglang_hspark.drafters.known import SMALL_MODEL

COLUMNS = ["plain", "ngram", "stock", "paper", "hspark"]
CONCURRENCIES = [1, 8]
SAMPLE_REQUESTS, FILE_REQUESTS = 2, 16  # in a run, unless more are sent at once


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Time plain decoding, NGRAM, the drafter alone, the paper's policy and ours.

    Starts a server for each, and compares their outputs. Any other flag goes to the servers that
    can use it."""

    def several(flag: str, metavar: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=help, **options)

    parser.add_argument(
        "--model-path", metavar="MODEL", help=f"default: {SMALL_MODEL}, or a running server's"
    )
    several(
        "--requests",
        "FILE",
        "OpenAI-style or ShareGPT files, each reported apart (default: editing and chat samples)",
        type=path,
    )
    several(
        "--columns",
        "COLUMN",
        f"what to compare (default: {' '.join(COLUMNS)}). One may have a name and flags of its "
        "own: 'short=hspark --speculative-hspark-max-chain 31'",
    )
    several("--base-url", "[NAME=]URL", "time running servers instead, and flush their caches")
    several(
        "--concurrency",
        "N",
        f"requests at once (default: {' '.join(map(str, CONCURRENCIES))})",
        type=between(1, LARGEST_BATCH),
    )
    several(
        "--num-requests",
        "N",
        "in a run, and never fewer than go at once: one number, or one for each concurrency "
        f"(default: {SAMPLE_REQUESTS} of a sample, up to {FILE_REQUESTS} of a file)",
        type=between(1, 2**20),
    )
    parser.add_argument(
        "--repeats", type=between(1, 1000), default=3, metavar="N", help="runs a cell" + DEFAULT
    )
    parser.add_argument(
        "--max-tokens",
        type=between(1, 2**20),
        metavar="N",
        help="most for any answer (default: the request's own limit, else 1024)",
    )
    parser.add_argument(
        "--temperature",
        type=temperature,
        default=0,
        metavar="T",
        help="above 0, outputs are not compared" + DEFAULT,
    )
    parser.add_argument(
        "--side-by-side",
        action="store_true",
        help="keep all servers up and alternate them, so that the machine's drift hits all alike",
    )
    parser.add_argument("--api-key", metavar="KEY", help="of the running servers")
    parser.add_argument(
        "--output",
        "-o",
        type=path,
        metavar="FOLDER",
        help="for the JSON, table, plot and logs (default: hspark-bench-DATE-TIME)",
    )
    parser.add_argument(
        "--append",
        action="store_true",
        help="add these columns to those that earlier runs with --append left in the --output",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.set_defaults(server_flags=[])
