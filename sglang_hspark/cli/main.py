"""The `hspark` command line. A subcommand's module is imported only when it runs."""

import argparse
import signal
import sys
from importlib.metadata import version

from sglang_hspark.drafters import SMALL_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(prog="hspark", description="Hybrid Spark for SGLang.")
    parser.add_argument("--version", action="version", version=version("sglang-hspark"))
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        help="start a server, and stream an edit and a chat answer",
        description="Start a server, stream an edit of a source file and a chat answer, and show "
        "their speed. Any other flag goes to the server.",
        allow_abbrev=False,
    )
    demo.add_argument("--model-path", default=SMALL_MODEL, help="default: %(default)s")
    demo.add_argument("--compare", action="store_true", help="run plain decoding and DSPARK too")
    args, server_flags = parser.parse_known_args()

    from sglang_hspark.cli.demo import run_demo
    from sglang_hspark.cli.server import ServerError

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    try:
        run_demo(args.model_path, args.compare, server_flags)
    except (ServerError, OSError) as error:
        sys.exit(f"hspark: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
