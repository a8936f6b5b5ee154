"""Resolves HYBRID_SPARK to DSPARK with a wider verify window.

SGLang can register a custom algorithm, but then misses some thirty comparisons with "DSPARK".
This goes when a registered algorithm can inherit from a built-in one.
"""

import json
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.arg_groups.model_path_hook import check_gguf_file, is_mistral_native_format
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view

from hspark_patches import backends, refusals
from hspark_patches.flags import command_line_flags
from hspark_patches.hooks import Hook, install
from hspark_patches.worker import SERVING_PATCHES
from sglang_hspark.drafters import ANOTHER, KNOWN, NO_DRAFTER, check_fit, known_drafter
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import (
    ALGORITHM,
    FLAGS,
    MAX_CHAIN,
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
    install(*SERVING_PATCHES)  # here too, so that one which fails does so before the model loads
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
    cfg = resolving_view(server_args)
    hybrid = asks_for_hybrid(server_args)
    if (
        cfg.speculative_draft_model_path is None
        and str(cfg.speculative_algorithm).upper() == "DSPARK"
    ):
        _pick_drafter(server_args, hybrid)
    if hybrid and cfg.speculative_draft_model_path in (None, NO_DRAFTER):
        _resolve_lookup_alone(original, server_args)
    else:
        if hybrid:
            backends.choose_for_drafter(server_args, _checked_drafter(server_args))
            _load_drafter_as_stored(server_args)
        original(server_args)
    if hybrid:
        gamma, chain = cfg.speculative_num_draft_tokens - 1, options_of(server_args).max_chain
        if chain < gamma:
            raise LaunchError(
                f"{MAX_CHAIN.option} is {chain}, less than the drafter's block of {gamma} tokens",
                "raise it, or lower --speculative-dspark-block-size",
            )
        declare_resolution(
            server_args,
            ALGORITHM,
            speculative_dspark_block_size=gamma,
            speculative_num_draft_tokens=chain + 1,
        )


def _pick_drafter(server_args: Any, hybrid: bool) -> None:
    if not hybrid and speculative_hook._target_checkpoint_bundles_dspark_draft(server_args):
        return
    cfg, model = resolving_view(server_args), server_args.model_path
    drafter = KNOWN.get(model)
    if drafter is None:
        with suppress(OSError) if hybrid else nullcontext():  # the hub may not answer
            drafter = speculative_hook._target_checkpoint_dspark_subfolder(
                cfg.model_path, cfg.revision, cfg.download_dir
            )
    drafter = drafter or known_drafter(model)
    if drafter is not None:
        logger.info("Drafting with %s.", drafter)
        declare_resolution(server_args, ALGORITHM, speculative_draft_model_path=drafter)
        if not hybrid and drafter in KNOWN.values():
            _load_drafter_as_stored(server_args)


def _load_drafter_as_stored(server_args: Any) -> None:
    """SGLang would load the drafter with the target's --quantization and --load-format, which its
    weights may not have. It would also keep the drafter's own dtype, though the drafter uses the
    target's embeddings, which are in float16 in most AWQ and GPTQ builds."""
    cfg, changes = resolving_view(server_args), dict[str, Any]()
    if cfg.speculative_draft_model_path == cfg.model_path:
        return
    if not cfg._speculative_draft_quantization_explicitly_set:
        changes["speculative_draft_model_quantization"] = None
    targets_own = cfg.load_format in ("bitsandbytes", "gguf", "mistral")
    if cfg.load_format == "auto":  # SGLang detects these two later
        targets_own = check_gguf_file(cfg.model_path) or is_mistral_native_format(server_args)
    if cfg.speculative_draft_load_format is None and targets_own:
        changes["speculative_draft_load_format"] = "auto"
    if cfg.dtype == "auto":
        changes["dtype"] = str(model_config_of(server_args).dtype).removeprefix("torch.")
    declare_resolution(server_args, ALGORITHM, **changes)


def _resolve_lookup_alone(original: Callable[[Any], None], server_args: Any) -> None:
    """DSpark's handler wants a drafter to read, so it is shown the target. The block is then
    always empty, and as short as can be."""
    model = resolving_view(server_args).model_path
    declare_resolution(
        server_args, ALGORITHM, speculative_draft_model_path=model, speculative_dspark_block_size=1
    )
    original(server_args)
    declare_resolution(server_args, ALGORITHM, speculative_draft_model_path=None)


def _checked_drafter(server_args: Any) -> Any:
    """The drafter's config, if it fits the model."""
    from sglang.srt.speculative.dspark_components.dspark_config import parse_dspark_draft_config
    from sglang.srt.utils.hf_transformers_utils import get_config

    cfg, target = resolving_view(server_args), model_config_of(server_args)
    drafter = cfg.speculative_draft_model_path
    try:
        config = get_config(
            drafter,
            trust_remote_code=cfg.trust_remote_code,
            revision=cfg.speculative_draft_model_revision,
            model_override_args=json.loads(cfg.json_model_override_args),
        )
        dspark = parse_dspark_draft_config(draft_hf_config=config)
    except Exception as error:
        raise LaunchError(f"cannot read the drafter {drafter} ({error})", ANOTHER) from error
    check_fit(drafter, config.get_text_config(), dspark, target.hf_text_config)
    return config.get_text_config()


HOOKS = [
    Hook("srt.arg_groups.pipeline.run_resolution_pipeline", "around", _resolve),
    Hook("srt.arg_groups.model_hook.handle_model_specific_adjustments", "around", _resolve_model),
    Hook("srt.arg_groups.speculative_hook.handle_speculative_decoding", "around", _resolve_drafter),
]
