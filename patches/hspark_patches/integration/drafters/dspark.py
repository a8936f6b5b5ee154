"""The launch of a DSpark drafter."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.speculative.dspark_components.dspark_config import parse_dspark_draft_config

from hspark_patches.integration import backends
from hspark_patches.integration.drafters.fit import check_fit, check_mask_token
from hspark_patches.integration.drafters.recognition import draft_config
from sglang_hspark.drafters.known import ANOTHER
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import ALGORITHM

PATCHES = ("fixes.dspark_updates",)


def resolve(server_args: Any, handle: Callable[[Any], None]) -> int:
    config, target = draft_config(server_args), model_config_of(server_args).hf_text_config
    drafter, text = config.model_path, config.hf_text_config
    dspark = parse_dspark_draft_config(draft_hf_config=config.hf_config)
    layers = dspark.num_target_layers, dspark.target_layer_ids
    check_fit(drafter, target, text.hidden_size, text.vocab_size, *layers)
    lacks = {
        "Markov head": not dspark.require_markov(),
        "confidence head": not getattr(text, "enable_confidence_head", True),
        "mask token": dspark.mask_token_id is None,
    }
    for name, lacking in lacks.items():
        if lacking:
            raise LaunchError(f"the drafter {drafter} has no {name}", ANOTHER)
    check_mask_token(drafter, target, dspark.mask_token_id)

    if not is_deepseek_v4(config.hf_config):  # SGLang gives that one its own backend
        backends.choose_for_blocks(server_args, text)
    handle(server_args)
    gamma = resolving_view(server_args).speculative_num_draft_tokens - 1
    declare_resolution(server_args, ALGORITHM, speculative_dspark_block_size=gamma)
    return gamma
