"""Decides whether chains are verified packed or evenly, and how wide. `resolve` calls it."""

from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs.hybrid_arch import hybrid_kda_config, mambaish_config

from hspark_patches.integration import compressed, dsa
from hspark_patches.integration.recurrent import replays
from hspark_patches.integration.scattered import scattered_width, scattering_flag
from sglang_hspark.kinds import NONE
from sglang_hspark.options import options_of
from sglang_hspark.policy.tiers import LEAST_WIDTH, even_widths

# Where there is only one width, it is one of these, unless the drafter's block needs more.
USUAL_WIDTH, LORA_WIDTH = 4, 8  # the first is stock's default for MTP


def why_even(server_args: Any) -> str | None:
    """What rules out packed chains on any attention backend."""
    reasons = {
        "the model compresses its keys": compressed.compresses(model_config_of(server_args)),
        "the model has recurrent layers": _is_recurrent(server_args),
        "LoRA takes one width": _has_lora(server_args),
        "its rows are dealt out among the ranks": scattering_flag(server_args),
    }
    present = (words for words, holds in reasons.items() if holds)
    return next(present, options_of(server_args).why_even)


def widths_for(server_args: Any, gamma: int) -> tuple[int, ...]:
    """None if chains are packed."""
    options, cfg = options_of(server_args), resolving_view(server_args)
    if not options.why_even:
        return ()
    if scattering_flag(server_args):
        return (scattered_width(server_args, gamma),)
    rows, model = options.max_chain + 1, model_config_of(server_args)

    def one(width: int) -> tuple[int]:
        return (max(gamma + 1, min(rows, width)),)

    if compressed.compresses(model):
        return (compressed.width_for(model, gamma),)
    if _is_recurrent(server_args) and not replays(server_args):
        # Some kernels lay the states of a narrower pass out otherwise than the commit reads them.
        # And every row's state takes the memory of a request's.
        return one(USUAL_WIDTH if options.drafter == NONE else LEAST_WIDTH)
    if dsa.takes_one_width(server_args):
        return one(USUAL_WIDTH)
    if hybrid_kda_config(model) and server_args.enable_linear_replayssm_spec:
        # Every cached state has a record, so a longer one than the user's would cost requests.
        rows = min(rows, cfg.linear_replayssm_cache_len // 2)
    if _has_lora(server_args):
        return one(LORA_WIDTH)
    return even_widths(gamma, rows - 1, options.config)


def _is_recurrent(server_args: Any) -> bool:
    return mambaish_config(model_config_of(server_args)) is not None


def _has_lora(server_args: Any) -> bool:
    cfg = resolving_view(server_args)
    return bool(cfg.enable_lora or cfg.lora_paths)
