"""Installs the serving patches in a server whose arguments another process has resolved.

`Runtime` spawns one, whose tokenizer would run unpatched. This goes when those patches do.
"""

from typing import Any

from hspark_patches.install import HTTP, install
from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid


def _install(server_args: Any) -> None:
    if asks_for_hybrid(server_args):
        install(*HTTP)


HOOKS = [Hook("srt.server_args.ServerArgs.check_server_args", "before", _install)]
