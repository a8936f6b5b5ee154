"""The launch of EAGLE, EAGLE-3 or an MTP head."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view

from hspark_patches.integration import backends
from hspark_patches.integration.drafters.fit import check_fit
from hspark_patches.integration.drafters.recognition import draft_config
from sglang_hspark.options import ALGORITHM

PATCHES = "integration.uneven", "integration.eagle"


def resolve(server_args: Any, handle: Callable[[Any], None]) -> int:
    config, target = draft_config(server_args), model_config_of(server_args).hf_text_config
    text, tapped = config.hf_text_config, getattr(config.hf_config, "eagle_config", None) or {}
    hidden = getattr(config.hf_config, "backbone_hidden_size", None)
    hidden = hidden or getattr(text, "target_hidden_size", None) or text.hidden_size
    layers = tapped.get("eagle_aux_hidden_state_layer_ids")
    check_fit(config.model_path, target, hidden, text.vocab_size, tapped=layers)

    backends.choose_for_tiers(server_args, config)
    declare_chain(server_args)
    # We pick the number of passes ourselves, and test every draft as a copy.
    declare_resolution(
        server_args, ALGORITHM, speculative_adaptive=False, speculative_use_rejection_sampling=False
    )
    handle(server_args)
    return resolving_view(server_args).speculative_num_steps


def declare_chain(server_args: Any) -> None:
    """As deep as the tree that the flags ask for, or that SGLang would draft by default."""
    cfg, model = resolving_view(server_args), model_config_of(server_args).hf_config
    usual, *_ = speculative_hook._auto_choose_speculative_params(
        server_args, model.architectures[0]
    )
    rows = cfg.speculative_num_draft_tokens
    steps = cfg.speculative_num_steps or (rows - 1 if rows else usual)
    declare_resolution(
        server_args,
        ALGORITHM,
        speculative_num_steps=steps,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=steps + 1,
    )
