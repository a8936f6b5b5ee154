"""Resolves HYBRID_SPARK to one of SGLang's own algorithms, with a wider verify window. That is
DSPARK until the drafter is known, and then the one that the drafter's kind names.

SGLang can register a custom algorithm, but then misses some thirty comparisons with "DSPARK".
This goes when a registered algorithm can inherit from a built-in one.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view

from hspark_patches.install import HTTP, install
from hspark_patches.integration import backends, compressed, drafters, recurrent, verification
from hspark_patches.integration.drafters import checkpoint
from hspark_patches.integration.launch import refusals
from hspark_patches.integration.launch.flags import command_line_flags
from sglang_hspark.cost.curve import ANY_CURVE
from sglang_hspark.errors import LaunchError
from sglang_hspark.hooks import Hook
from sglang_hspark.kinds import KINDS, NONE
from sglang_hspark.options import (
    ALGORITHM,
    FLAGS,
    MAX_CHAIN,
    PEER,
    Options,
    asks_for_hybrid,
    options_of,
)

logger = logging.getLogger(__name__)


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
            if _asks_for_peer(server_args):
                declare_resolution(server_args, PEER, speculative_algorithm="DSPARK")
            original(server_args)
    except LaunchError as error:
        if flags is None:
            raise
        raise SystemExit(str(error)) from None


def _asks_for_peer(server_args: Any) -> bool:
    return (server_args.speculative_algorithm or "").upper() == PEER


def _resolve_hybrid(
    original: Callable[[Any], None], server_args: Any, flags: dict[str, str]
) -> None:
    server_args._hspark_options = Options.parse(flags)
    if server_args.disaggregation_mode == "prefill":  # it has no steps to time or to check
        idle = options_of(server_args)._replace(cost_curve=ANY_CURVE, self_check=False)
        server_args._hspark_options = idle
    refusals.check_flags(server_args)
    install(*HTTP)  # with the scheduler's, so that one which fails does so before the model loads
    declare_resolution(server_args, ALGORITHM, speculative_algorithm="DSPARK")
    if server_args.speculative_use_block_verification:
        logger.info("%s verifies token by token, which gives the same distribution.", ALGORITHM)
        declare_resolution(server_args, ALGORITHM, speculative_use_block_verification=False)
    original(server_args)
    refusals.check_resolved(server_args)


def _resolve_kind(server_args: Any) -> None:
    """Before the first step that goes by the algorithm's name."""
    if not ((hybrid := asks_for_hybrid(server_args)) or _asks_for_peer(server_args)):
        return
    cfg, kind = resolving_view(server_args), checkpoint.find(server_args)
    declare_resolution(server_args, ALGORITHM, speculative_algorithm=KINDS[kind].algorithm)
    if not hybrid:
        if kind == NONE:
            raise LaunchError("the model has no drafter", "pass --speculative-draft-model-path")
        return
    server_args._hspark_options = options_of(server_args)._replace(drafter=kind)
    if (cfg.speculative_eagle_topk or 1) > 1:
        logger.warning("%s drafts a chain, so it takes a top-k of 1.", ALGORITHM)
        declare_resolution(server_args, ALGORITHM, speculative_eagle_topk=1)


def _resolve_model(original: Callable[[Any], None], server_args: Any) -> None:
    """The first step at which SGLang would pick an attention backend."""
    if asks_for_hybrid(server_args):
        refusals.check_model(model_config_of(server_args))
        compressed.resolve(server_args)
        recurrent.ask_for_replay(server_args)
        why_even = verification.why_even(server_args)
        server_args._hspark_options = options_of(server_args)._replace(why_even=why_even)
        backends.choose_for_target(server_args, original)
    original(server_args)


def _resolve_drafter(original: Callable[[Any], None], server_args: Any) -> None:
    """Stock DSPARK gets a known drafter too, where it would otherwise refuse to start."""
    if not asks_for_hybrid(server_args):
        cfg = resolving_view(server_args)
        is_dspark = str(cfg.speculative_algorithm).upper() == "DSPARK"
        if is_dspark and cfg.speculative_draft_model_path is None:
            checkpoint.pick_dspark(server_args, hybrid=False)
        return original(server_args)
    options = options_of(server_args)
    kind = drafters.module_of(options.drafter)
    install(*kind.PATCHES)
    if (gamma := kind.resolve(server_args, original)) < 1:
        raise LaunchError(
            "the drafter's block has no tokens", "raise --speculative-num-draft-tokens to 2 or more"
        )
    if options.max_chain < gamma:
        raise LaunchError(
            f"{MAX_CHAIN.option} is {options.max_chain}, less than the drafter's block of "
            f"{gamma} tokens",
            f"raise it to at least {gamma}",
        )
    widths = verification.widths_for(server_args, gamma)
    width = max(widths, default=options.max_chain + 1)
    server_args._hspark_options = options._replace(gamma=gamma, max_chain=width - 1, widths=widths)
    declare_resolution(server_args, ALGORITHM, speculative_num_draft_tokens=width)
    recurrent.fit_record(server_args, width)


HOOKS = [
    Hook("srt.arg_groups.memory_hook.handle_gpu_memory_settings", "before", _resolve_kind),
    Hook("srt.arg_groups.pipeline.run_resolution_pipeline", "around", _resolve),
    Hook("srt.arg_groups.model_hook.handle_model_specific_adjustments", "around", _resolve_model),
    Hook("srt.arg_groups.speculative_hook.handle_speculative_decoding", "around", _resolve_drafter),
]
