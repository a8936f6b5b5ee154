"""Adds our flags to SGLang's command line. Goes when a plugin can declare ServerArgs fields."""

import argparse
from typing import Any

from sglang_hspark.hooks import Hook
from sglang_hspark.options import FLAGS


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("HYBRID_SPARK")
    for flag in FLAGS:
        group.add_argument(flag.option, dest=flag.variable, help=f"{flag.help} Or {flag.variable}.")


def _keep_flags(server_args: Any, _: type, args: argparse.Namespace) -> None:
    values = {flag.name: getattr(args, flag.variable, None) for flag in FLAGS}
    server_args._hspark_flags = {name: value for name, value in values.items() if value is not None}


def command_line_flags(server_args: Any) -> dict[str, str] | None:
    """Those of our flags that were given, by name; None if there was no command line."""
    return getattr(server_args, "_hspark_flags", None)


HOOKS = [
    Hook("srt.server_args.ServerArgs.add_cli_args", "after", _add_flags),
    Hook("srt.server_args.ServerArgs.from_cli_args", "after", _keep_flags),
]
