"""The launch of a DSpark drafter."""

import json
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.speculative.dspark_components.dspark_config import parse_dspark_draft_config
from sglang.srt.utils.hf_transformers_utils import get_config

from hspark_patches.integration import backends
from hspark_patches.integration.drafters.checkpoint import load_as_stored
from sglang_hspark.drafters.known import ANOTHER
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import ALGORITHM

SGLANG_ALGORITHM = "DSPARK"
PATCHES = ("fixes.dspark_updates",)


def resolve(server_args: Any, handle: Callable[[Any], None]) -> int:
    backends.choose_for_drafter(server_args, _checked_config(server_args))
    load_as_stored(server_args)
    handle(server_args)
    gamma = resolving_view(server_args).speculative_num_draft_tokens - 1
    declare_resolution(server_args, ALGORITHM, speculative_dspark_block_size=gamma)
    return gamma


def _checked_config(server_args: Any) -> Any:
    """The drafter's config, if it fits the model."""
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
    _check_fit(drafter, config.get_text_config(), dspark, target.hf_text_config)
    return config.get_text_config()


def _check_fit(drafter: str, config: Any, dspark: Any, target: Any) -> None:
    """`config` is the drafter's, `dspark` SGLang's reading of it, `target` the model's."""
    layers = target.num_hidden_layers
    pairs = {
        "hidden size": (config.hidden_size, target.hidden_size),
        "vocabulary size": (config.vocab_size, target.vocab_size),
        "layer count": (dspark.num_target_layers or layers, layers),
    }
    for name, (wanted, actual) in pairs.items():
        if wanted != actual:
            raise LaunchError(
                f"the drafter {drafter} is for a {name} of {wanted}, but the model's is {actual}",
                ANOTHER,
            )
    if (deepest := max(dspark.target_layer_ids or [0])) >= layers:
        raise LaunchError(
            f"the drafter {drafter} reads a layer {deepest}, which is missing", ANOTHER
        )
    lacks = {
        "Markov head": not dspark.require_markov(),
        "confidence head": not getattr(config, "enable_confidence_head", True),
        "mask token in the model's vocabulary": dspark.mask_token_id is None
        or dspark.mask_token_id >= (getattr(target, "padded_vocab_size", 0) or target.vocab_size),
    }
    for name, lacking in lacks.items():
        if lacking:
            raise LaunchError(f"the drafter {drafter} has no {name}", ANOTHER)
