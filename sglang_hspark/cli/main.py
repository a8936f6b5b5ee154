"""The `hspark` command line. A subcommand's module is imported only when it runs."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pkgutil import iter_modules

from sglang_hspark.cli import arguments
from sglang_hspark.errors import InputError, ServerError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="hspark", description="Hybrid Spark for SGLang.")
    parser.add_argument("--version", action="version", version=version("sglang-hspark"))
    commands = parser.add_subparsers(dest="command", required=True)
    for _, name, _ in iter_modules(arguments.__path__):
        add_arguments = import_module(f"{arguments.__name__}.{name}").add_arguments
        about = add_arguments.__doc__ or ""
        summary = about.partition("\n")[0]
        add_arguments(
            commands.add_parser(name, help=summary, description=about, allow_abbrev=False)
        )
    args, others = parser.parse_known_args(argv)
    if "server_flags" in args and (not others or others[0].startswith("-")):
        args.server_flags = others
        # So that the server is stopped. A script's background job starts with SIGINT ignored,
        # but its server would still die of one.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the locale
        sys.stdout.reconfigure(errors="replace")
    try:
        import_module(f"sglang_hspark.cli.{args.command}").run(args)
    except (InputError, ServerError, OSError) as error:
        sys.exit(f"hspark: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
