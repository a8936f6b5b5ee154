"""Packs the CPU platform's weights anew after an update, which would otherwise change nothing.

This goes when SGLang calls the platform's `post_load_model` after updates too.
"""

from typing import Any

from hspark_patches.hooks import Hook
from sglang_hspark.cpu.linear import pack_weights


def _repack(_: Any, updater: Any, *args: Any, **kwargs: Any) -> None:
    pack_weights(updater.get_model())


_UPDATER = "srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "load_weights_from_distributed",
    "end_weight_update",
)
HOOKS = [Hook(f"{_UPDATER}.{update}", "after", _repack) for update in _UPDATES]
