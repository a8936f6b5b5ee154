import argparse
from typing import Any

from sglang_hspark.cli.arguments import LARGEST_BATCH, between, path
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.policy.config import CONFIGS, IDEAS, LONGEST_CHAIN


def milliseconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Run the server's policy on traces, and report its speed under a cost curve.

    Needs no GPU. Options that take several values are replayed in every combination."""

    def several(flag: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=help, **options)

    parser.add_argument("traces", nargs="+", type=path, metavar="TRACES", help="trace files")
    several("--policy", "default: hspark", choices=[*CONFIGS, "oracle"])
    several("--batch-size", "default: 4", type=between(1, LARGEST_BATCH), metavar="N")
    several("--cost-curve", "JSON file of step costs", type=path, metavar="FILE", required=True)
    several("--max-chain", "default: the policy's", type=between(2, LONGEST_CHAIN), metavar="N")
    several(
        "--max-step-ms",
        "cut drafts so that a step takes no longer; inf for no bound (default: the policy's)",
        type=milliseconds,
        metavar="MS",
    )
    several(
        "--without",
        f"turn off one of hspark's ideas at a time: {', '.join(IDEAS)}; or nothing",
        choices=[*IDEAS, "nothing"],
        metavar="IDEA",
    )
    several(
        "--verification",
        "even gives every request as many rows, and charges them all (default: packed)",
        choices=["packed", "even"],
    )
    parser.add_argument(
        "--mix", action="store_true", help="serve the files together, a request of each in turn"
    )
    parser.add_argument("--calibration", type=path, metavar="FILE", help="default: the shipped one")
    parser.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help=f"for respelling, or none (default: the one that the traces name, else {SMALL_MODEL})",
    )
    parser.add_argument("--json", action="store_true", help="print an object, or a list of them")
    parser.add_argument("--plot", type=path, metavar="FILE", help="draw a picture too")
