"""What DeepSeek's sparse attention (DSA) allows. It runs on SGLang's own backend, evenly."""

from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs.model_config import is_deepseek_dsa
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
    """Stock allows these. Under the first it hands the indexer's state to the decode server, and
    under the others it pads the backend's lengths."""
    is_split = resolving_view(server_args).disaggregation_mode != "null"
    flag = "--disaggregation-mode" if is_split else scattering_flag(server_args)
    if flag and _has_dsa(server_args):
        raise LaunchError(
            f"{flag} is not supported with sparse attention", f"drop it, or {ANOTHER_ALGORITHM}"
        )


def _has_dsa(server_args: Any) -> bool:
    return is_deepseek_dsa(model_config_of(server_args).hf_config)
