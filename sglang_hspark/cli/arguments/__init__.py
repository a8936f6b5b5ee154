"""Each subcommand's arguments, apart from its code so that `--help` imports nothing heavy.

A module has `add_arguments`, whose docstring is the command's help.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

LARGEST_BATCH = 1024
DEFAULT = " (default: %(default)s)"


def path(text: str) -> Path:
    return Path(text).expanduser()


def between(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse
