"""Refuses NGRAM on the CPU platform, where it would fail only at its first decode step.

It verifies a tree, with kernels of SGLang's CPU engine and a mask that our attention ignores.
This goes when the platform has both.
"""

from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view

from sglang_hspark.errors import LaunchError
from sglang_hspark.hooks import Hook
from sglang_hspark.options import ALGORITHM


def _refuse(server_args: Any) -> None:
    if resolving_view(server_args).device == "cpu":
        raise LaunchError(
            "the CPU platform cannot verify NGRAM's trees", f"use a GPU, or {ALGORITHM}"
        )


HOOKS = [Hook("srt.arg_groups.speculative_hook._handle_ngram", "before", _refuse)]
