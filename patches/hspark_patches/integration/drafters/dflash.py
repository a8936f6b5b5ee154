"""The launch of a DFlash drafter."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

from hspark_patches.integration import backends
from hspark_patches.integration.drafters.fit import check_fit, check_mask_token
from hspark_patches.integration.drafters.recognition import draft_config

PATCHES = ("integration.uneven",)


def resolve(server_args: Any, handle: Callable[[Any], None]) -> int:
    config, target = draft_config(server_args), model_config_of(server_args).hf_text_config
    drafter, text = config.model_path, config.hf_text_config
    dflash = parse_dflash_draft_config(draft_hf_config=config.hf_config)
    check_fit(drafter, target, text.hidden_size, None, tapped=dflash.target_layer_ids)
    check_mask_token(drafter, target, dflash.mask_token_id or 0)

    backends.choose_for_blocks(server_args, text)
    handle(server_args)
    return resolving_view(server_args).speculative_num_draft_tokens - 1
