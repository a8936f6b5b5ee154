"""Resolves HYBRID_SPARK to one of SGLang's own algorithms, with a wider verify window. That is
DSPARK until the drafter is known, and then the one that the drafter's kind names.

SGLang can register a custom algorithm, but then misses some thirty comparisons with "DSPARK".
This goes when a registered algorithm can inherit from a built-in one.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view

from hspark_patches.install import HTTP, install
from hspark_patches.integration import backends, drafters
from hspark_patches.integration.drafters import checkpoint
from hspark_patches.integration.launch import refusals
from hspark_patches.integration.launch.flags import command_line_flags
from sglang_hspark.errors import LaunchError
from sglang_hspark.hooks import Hook
from sglang_hspark.options import (
    ALGORITHM,
    FLAGS,
    MAX_CHAIN,
    Options,
    asks_for_hybrid,
    options_of,
)


def _resolve(original: Callable[[Any], None], server_args: Any) -> None:
    flags = command_line_flags(server_args)
    try:
        if asks_for_hybrid(server_args):
            _resolve_hybrid(original, server_args, flags or {})
        elif given := [flag.option for flag in FLAGS if flag.name in (flags or {})]:
            raise LaunchError(
                f"{given[0]} was given for another algorithm",
                f"drop it, or pass --speculative-algorithm {ALGORITHM}",
            )
        else:
            original(server_args)
    except LaunchError as error:
        if flags is None:
            raise
        raise SystemExit(str(error)) from None


def _resolve_hybrid(
    original: Callable[[Any], None], server_args: Any, flags: dict[str, str]
) -> None:
    server_args._hspark_options = Options.parse(flags)
    refusals.check_flags(server_args)
    install(*HTTP)  # with the scheduler's, so that one which fails does so before the model loads
    declare_resolution(server_args, ALGORITHM, speculative_algorithm="DSPARK")
    original(server_args)
    refusals.check_resolved(server_args)


def _resolve_model(original: Callable[[Any], None], server_args: Any) -> None:
    """The first step at which SGLang would pick an attention backend."""
    if asks_for_hybrid(server_args):
        refusals.check_model(model_config_of(server_args))
        backends.choose_for_target(server_args, original)
    original(server_args)


def _resolve_drafter(original: Callable[[Any], None], server_args: Any) -> None:
    """Stock DSPARK gets a known drafter too, where it would otherwise refuse to start."""
    cfg, hybrid = resolving_view(server_args), asks_for_hybrid(server_args)
    is_dspark = str(cfg.speculative_algorithm).upper() == "DSPARK"
    if is_dspark and cfg.speculative_draft_model_path is None:
        checkpoint.pick(server_args, hybrid)
    if not hybrid:
        return original(server_args)
    options = options_of(server_args)._replace(drafter=checkpoint.kind_of(server_args))
    server_args._hspark_options = options
    kind = drafters.kind(options.drafter)
    install(*kind.PATCHES)
    declare_resolution(server_args, ALGORITHM, speculative_algorithm=kind.SGLANG_ALGORITHM)
    gamma = kind.resolve(server_args, original)
    if options.max_chain < gamma:
        raise LaunchError(
            f"{MAX_CHAIN.option} is {options.max_chain}, less than the drafter's block of "
            f"{gamma} tokens",
            f"raise it to at least {gamma}",
        )
    server_args._hspark_options = options._replace(gamma=gamma)
    declare_resolution(server_args, ALGORITHM, speculative_num_draft_tokens=options.max_chain + 1)


HOOKS = [
    Hook("srt.arg_groups.pipeline.run_resolution_pipeline", "around", _resolve),
    Hook("srt.arg_groups.model_hook.handle_model_specific_adjustments", "around", _resolve_model),
    Hook("srt.arg_groups.speculative_hook.handle_speculative_decoding", "around", _resolve_drafter),
]
