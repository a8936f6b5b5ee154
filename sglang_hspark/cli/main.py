"""The `hspark` command line. A subcommand's module is imported only when it runs."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sglang_hspark.drafters import SMALL_MODEL
from sglang_hspark.errors import InputError, ServerError
from sglang_hspark.policy.settings import IDEAS, LONGEST_CHAIN, SETTINGS

LARGEST_BATCH = 1024
DEFAULT = " (default: %(default)s)"


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _between(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def _demo(parser: argparse.ArgumentParser) -> None:
    """Start a server, and stream an edit and a chat answer.

    Shows their speed. Any other flag goes to the server."""
    parser.add_argument("--model-path", default=SMALL_MODEL, help="the model" + DEFAULT)
    parser.add_argument("--compare", action="store_true", help="run plain decoding and DSPARK too")
    parser.set_defaults(server_flags=[])


def _replay(parser: argparse.ArgumentParser) -> None:
    """Run the server's policy on traces, and report its speed under a cost curve.

    Needs no GPU. Options that take several values are replayed in every combination."""

    def several(flag: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=help, **options)

    parser.add_argument("traces", nargs="+", type=_path, metavar="TRACES", help="trace files")
    several("--policy", "default: hspark", choices=[*SETTINGS, "oracle"])
    several("--batch-size", "default: 4", type=_between(1, LARGEST_BATCH), metavar="N")
    several("--cost-curve", "JSON file of step costs", type=_path, metavar="FILE", required=True)
    several("--max-chain", "default: the policy's", type=_between(2, LONGEST_CHAIN), metavar="N")
    several(
        "--without",
        f"turn off one of hspark's ideas at a time: {', '.join(IDEAS)}; or nothing",
        choices=[*IDEAS, "nothing"],
        metavar="IDEA",
    )
    parser.add_argument(
        "--calibration", type=_path, metavar="FILE", help="default: the shipped one"
    )
    parser.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help=f"for respelling, or none (default: the one that the traces name, else {SMALL_MODEL})",
    )
    parser.add_argument("--json", action="store_true", help="print an object, or a list of them")
    parser.add_argument("--plot", type=_path, metavar="FILE", help="draw a picture too")


def _record(parser: argparse.ArgumentParser) -> None:
    """Start a server, and write traces of its greedy answers to a file of requests.

    Any other flag goes to the server."""
    parser.add_argument("requests", type=_path, metavar="REQUESTS", help="one JSON request a line")
    parser.add_argument("--output", "-o", type=_path, metavar="TRACES", required=True)
    parser.add_argument("--model-path", default=SMALL_MODEL, help="the model" + DEFAULT)
    parser.add_argument(
        "--max-tokens",
        type=_between(1, 2**20),
        default=1024,
        metavar="N",
        help="for a request that gives none" + DEFAULT,
    )
    parser.set_defaults(server_flags=[])


def _calibrate(parser: argparse.ArgumentParser) -> None:
    """Fit the chance that a copied token is accepted, and write it to a file for the server.

    A .jsonl file holds traces, or requests with a `reference`. Any other is plain text."""
    parser.add_argument("files", nargs="+", type=_path, metavar="FILE", help="what to fit on")
    parser.add_argument("--output", "-o", type=_path, metavar="JSON", required=True)
    parser.add_argument(
        "--check",
        nargs="+",
        action="extend",
        default=[],
        type=_path,
        metavar="FILE",
        help="report the calibration on these too, without fitting on them",
    )
    parser.add_argument(
        "--tokenizer", default=SMALL_MODEL, metavar="MODEL", help="for text" + DEFAULT
    )
    parser.add_argument("--json", action="store_true", help="print the report as an object")


COMMANDS = {"demo": _demo, "replay": _replay, "record": _record, "calibrate": _calibrate}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="hspark", description="Hybrid Spark for SGLang.")
    parser.add_argument("--version", action="version", version=version("sglang-hspark"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_arguments in COMMANDS.items():
        about = add_arguments.__doc__ or ""
        summary = about.partition("\n")[0]
        add_arguments(
            commands.add_parser(name, help=summary, description=about, allow_abbrev=False)
        )
    args, others = parser.parse_known_args(argv)
    if "server_flags" in args:
        args.server_flags = others
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    try:
        import_module(f"sglang_hspark.cli.{args.command}").run(args)
    except (InputError, ServerError, OSError) as error:
        sys.exit(f"hspark: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
