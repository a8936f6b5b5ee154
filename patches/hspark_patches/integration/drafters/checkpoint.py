"""Finds the drafter's checkpoint."""

import logging
from contextlib import nullcontext, suppress
from typing import Any

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.arg_groups.model_path_hook import check_gguf_file, is_mistral_native_format
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view

from hspark_patches.integration.drafters.recognition import carries_mtp_head, kind_of
from sglang_hspark.drafters.known import KNOWN, NO_DRAFTER, known_drafter
from sglang_hspark.kinds import NONE
from sglang_hspark.options import ALGORITHM

logger = logging.getLogger(__name__)


def find(server_args: Any) -> str:
    """The kind of the drafter that the launch names, or else of the one that suits its model."""
    cfg = resolving_view(server_args)
    if cfg.speculative_draft_model_path == NO_DRAFTER:
        return NONE
    if cfg.speculative_draft_model_path is None:
        # A model may have both. DSpark takes no number of steps, so such a flag asks for MTP.
        asks_for_mtp = (cfg.speculative_num_steps or 1) > 1
        if speculative_hook._target_checkpoint_bundles_dspark_draft(server_args):
            return "mtp" if asks_for_mtp else _pick_bundled(server_args)
        has_head = carries_mtp_head(server_args)
        if not (has_head and asks_for_mtp):
            pick_dspark(server_args, hybrid=True)
        if cfg.speculative_draft_model_path is None:
            return "mtp" if has_head else NONE
    load_as_stored(server_args)
    return kind_of(server_args)


def _pick_bundled(server_args: Any) -> str:
    """The DSpark drafter whose weights lie among the model's own."""
    cfg = resolving_view(server_args)
    declare_resolution(
        server_args,
        ALGORITHM,
        speculative_draft_model_path=cfg.model_path,
        speculative_draft_model_revision=cfg.revision,
    )
    return "dspark"


def pick_dspark(server_args: Any, hybrid: bool) -> None:
    """Where the launch names none. If not `hybrid`, it is for stock DSPARK."""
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
            load_as_stored(server_args)


def load_as_stored(server_args: Any) -> None:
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
