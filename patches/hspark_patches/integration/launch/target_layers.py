"""Lets the target load with no drafter, or with one whose window is shorter than its own.

SGLang reads the drafter's config to learn which of the target's layers to tap, before any worker
of ours exists. This goes when DSPARK can do without a drafter.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs

from sglang_hspark.hooks import Hook
from sglang_hspark.kinds import NONE
from sglang_hspark.options import asks_for_hybrid, options_of


def _tap_layers(original: Callable[..., None], **given: Any) -> None:
    if not asks_for_hybrid(given["server_args"]):
        original(**given)
    elif options_of(given["server_args"]).drafter != NONE:
        with envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.override(True):
            original(**given)
        if given["spec_algorithm"].is_frozen_kv_mtp():  # SGLang would set KV memory aside for it
            given["config"].eagle_draft_num_layers = None


_MODULE = "srt.model_executor.model_runner_components.spec_aux_hidden_state"
HOOKS = [
    Hook(f"{_MODULE}._resolve_{family}_aux_hidden_state", "around", _tap_layers)
    for family in ("dflash", "eagle")
]
