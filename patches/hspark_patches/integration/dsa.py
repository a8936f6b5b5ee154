"""What DeepSeek's sparse attention (DSA) allows. It runs on SGLang's own backend, evenly."""

from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs.model_config import get_dsa_index_kpool, is_deepseek_dsa
from sglang.srt.runtime_context import get_platform

from hspark_patches.integration.scattered import scattering_flag
from sglang_hspark.attention.choice import ANOTHER_ALGORITHM
from sglang_hspark.errors import LaunchError

# Other models with DSA have layers and MTP heads of their own, which we have not followed.
ARCHITECTURES = (
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "Glm5NextForConditionalGeneration",
)


def is_unknown(config: Any) -> bool:
    return is_deepseek_dsa(config) and config.architectures[0] not in ARCHITECTURES


def takes_one_width(server_args: Any) -> bool:
    """On Hopper each row is a query of its own to every kernel, so any width will do. On SM100 the
    indexer's kernel is built for the width."""
    return _has_dsa(server_args) and not get_platform().is_sm90


def check_flags(server_args: Any) -> None:
    """Stock allows each of these."""
    if not _has_dsa(server_args):
        return
    cfg, config = resolving_view(server_args), model_config_of(server_args).hf_config
    flags = {
        # Stock hands the indexer's choices to the decode server.
        "--disaggregation-mode": cfg.disaggregation_mode != "null",
        # A turn may end inside a pool of index keys, whose inputs later rows have overwritten.
        "--enable-streaming-session": cfg.enable_streaming_session
        and get_dsa_index_kpool(config) > 1,
    }
    # Where rows are dealt out, the backend pads its lengths by counts that the scheduler makes.
    if flag := next(filter(flags.get, flags), scattering_flag(server_args)):
        raise LaunchError(
            f"{flag} is not supported with this model's sparse attention",
            f"drop it, or {ANOTHER_ALGORITHM}",
        )


def _has_dsa(server_args: Any) -> bool:
    return is_deepseek_dsa(model_config_of(server_args).hf_config)
