"""The launch of a model that compresses its keys in groups: DeepSeek-V4, or Qwen3.8-Flash-Next.

A request's open group waits in a small ring, beside other state that a step must commit. So we keep
to the pass that stock SGLang runs for them: at one width, with the model's own drafter.
"""

from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.configs.model_config import is_deepseek_v4, is_qwen4_exp
from sglang.srt.environ import envs
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.runtime_context import get_platform

from hspark_patches.integration.drafters.recognition import draft_config
from sglang_hspark.attention.choice import ANOTHER_ALGORITHM
from sglang_hspark.errors import LaunchError
from sglang_hspark.kinds import NONE
from sglang_hspark.options import ALGORITHM, options_of
from sglang_hspark.policy.tiers import LEAST_WIDTH

# Fields of ServerArgs that must be off.
FLAGS = (
    "enable_encoder_swa_bounded_replay",  # the drafter's KV lies by request, and we write by slot
    "enable_linear_replayssm_spec",  # its commit leaves out Qwen's n-gram state
    "enable_streaming_session",  # a turn may end inside a group that later rows have overwritten
    # These change the pass or the state, and have not been followed through our step.
    "enable_linear_replayssm",
    "enable_lora",
    "enable_mixed_chunk",
    "enable_multi_layer_eagle",
    "enable_nvidia_megakernel",
    "lora_paths",
    "moe_dense_tp_size",
)
# And those that must have one of these values.
CHOICES = {
    "disaggregation_mode": ("null",),
    "dsv4_attn_backend": ("auto", "flashmla", "flashmla_mega"),
    "moe_a2a_backend": ("none",),
}
VARIABLES = (
    "SGLANG_OPT_USE_ONLINE_COMPRESS",  # it needs the host's lengths without the chains
    "SGLANG_OPT_DSV41_TARGET_METADATA_EARLY",  # stock's worker prepares it
)


def compresses(model: Any) -> bool:
    """`model` is a ModelConfig."""
    return is_deepseek_v4(model.hf_config) or is_qwen4_exp(model.hf_config)


def resolve(server_args: Any) -> None:
    """Once the drafter's kind is known, and before SGLang applies its rules for the model."""
    if not compresses(model_config_of(server_args)):
        return
    cfg = resolving_view(server_args)
    if not (cfg.device == "cuda" and get_platform().is_cuda):
        raise LaunchError("this model is served only on NVIDIA GPUs", ANOTHER_ALGORITHM)
    if options_of(server_args).drafter == NONE or not compresses(draft_config(server_args)):
        raise LaunchError(
            "this model is served only with its own MTP head or DSpark drafter",
            "use a checkpoint that has one, and drop --speculative-draft-model-path",
        )
    fields = [field for field in FLAGS if getattr(cfg, field)]
    fields += [field for field, values in CHOICES.items() if getattr(cfg, field) not in values]
    given = [f"--{field.replace('_', '-')}" for field in fields]
    if given := given + [name for name in VARIABLES if getattr(envs, name).get()]:
        raise LaunchError(
            f"{given[0]} is not supported with this model", f"drop it, or {ANOTHER_ALGORITHM}"
        )
    declare_resolution(server_args, ALGORITHM, speculative_eagle_topk=1)  # V4 has no default


def width_for(model: Any, gamma: int) -> int:
    width = max(gamma + 1, LEAST_WIDTH)
    if width > (most := _most_rows(model, width)):
        raise LaunchError(
            f"a step has {width} rows a request, but this model's cache takes {most}",
            f"draft {most - 1} tokens at the most" if most >= LEAST_WIDTH else ANOTHER_ALGORITHM,
        )
    return width


def _most_rows(model: Any, width: int) -> int:
    # Every launch imports this module, and that one imports kernels.
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import (
        get_compress_state_ring_size,
        get_compress_state_write_pad,
    )

    if qsa := parse_qsa_profile(model.hf_config):
        return qsa.compress_ratio
    ratios = {4, 128} & {*getattr(model, "compress_ratios", ())}
    rings = {ratio: get_compress_state_ring_size(ratio, width) for ratio in ratios}
    return min((get_compress_state_write_pad(*ring) for ring in rings.items()), default=width)
