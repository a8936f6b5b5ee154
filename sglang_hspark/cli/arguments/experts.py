import argparse

from sglang_hspark.cli.arguments import DEFAULT, between, path
from sglang_hspark.policy.config import LONGEST_CHAIN


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Measure and predict how many unique experts a chain touches in a mixture-of-experts model.

    Fits on one part of a text and reports for the rest. Needs no GPU."""
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--text", type=path, metavar="FILE", help="default: Python's manual and library"
    )
    source.add_argument(
        "--overlaps",
        nargs="+",
        type=share,
        metavar="SHARE",
        help="load no weights: the share of experts common to tokens 1, 2, ... apart",
    )
    parser.add_argument(
        "--apart",
        type=share,
        metavar="SHARE",
        help="with --overlaps: that share for tokens of different requests "
        "(default: top-k / experts)",
    )
    parser.add_argument(
        "--check", type=path, metavar="FILE", help="fit on the whole text, and report for this one"
    )
    parser.add_argument(
        "--max-tokens",
        type=between(512, 2**18),
        default=16384,
        metavar="N",
        help="read from each text, or drawn for --overlaps" + DEFAULT,
    )
    speedup = parser.add_argument_group("the predicted speed-up")
    speedup.add_argument(
        "--chain",
        type=between(1, LONGEST_CHAIN),
        default=7,
        metavar="N",
        help="draft tokens a request" + DEFAULT,
    )
    speedup.add_argument(
        "--acceptance", type=share, default=0.8, metavar="SHARE", help="of each" + DEFAULT
    )
    speedup.add_argument(
        "--expert-share",
        type=share,
        metavar="SHARE",
        help="of a one-token step's time (default: of the weights that it reads)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as an object")
    parser.add_argument("--plot", type=path, metavar="FILE", help="draw a picture too")
