"""Has recurrent layers replay their accepted rows, where they would keep a state for every row.

With a state a row, wide chains would take the memory of most requests. SGLang allows the replay of
gated delta under EAGLE alone, as only that worker commits it. Ours does under any drafter. This
goes when the replay is SGLang's default.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, hybrid_kda_config
from sglang.srt.configs.model_config import is_qwen4_exp
from sglang.srt.runtime_context import get_spec

from sglang_hspark.hooks import Hook
from sglang_hspark.options import ALGORITHM


def _can_replay(server_args: Any) -> bool:
    model = model_config_of(server_args)
    if is_qwen4_exp(model.hf_config):  # the replay's commit leaves out its n-gram state
        return False
    return bool(hybrid_gdn_config(model) or hybrid_kda_config(model))


def replays(server_args: Any) -> bool:
    """SGLang ignores the flag for other layers."""
    return resolving_view(server_args).enable_linear_replayssm_spec and _can_replay(server_args)


def ask_for_replay(server_args: Any) -> None:
    """Unless another flag rules it out. A state of 16 bits would be rounded otherwise than in
    plain decoding, so that is left to the user."""
    cfg = resolving_view(server_args)
    kernels = (
        cfg.linear_attn_backend,
        cfg.linear_attn_decode_backend,
        cfg.linear_attn_verify_backend,
    )
    if (
        _can_replay(server_args)
        and cfg.mamba_ssm_dtype in (None, "float32")
        and {*kernels} <= {None, "triton"}
        # A mixed chunk, or a decode server's retraction, would read a state that lacks its record.
        and (cfg.disaggregation_mode == "null" and not cfg.enable_mixed_chunk)
        and not (cfg.enable_linear_replayssm or cfg.enable_unified_memory)
    ):
        declare_resolution(server_args, ALGORITHM, enable_linear_replayssm_spec=True)


def fit_record(server_args: Any, width: int) -> None:
    """The record of replayed rows holds two steps, and its length is a power of two."""
    if (cfg := resolving_view(server_args)).enable_linear_replayssm_spec:
        rows = max(cfg.linear_replayssm_cache_len, 2 ** (2 * width - 1).bit_length())
        declare_resolution(server_args, ALGORITHM, linear_replayssm_cache_len=rows)


def _build_pool(original: Callable[..., Any], configurator: Any, **sizes: int) -> Any:
    with get_spec().override(speculative_algorithm="EAGLE"):
        return original(configurator, **sizes)


_CONFIGURATOR = "srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
HOOKS = [Hook(f"{_CONFIGURATOR}._build_hybrid_req_pool", "around", _build_pool)]
