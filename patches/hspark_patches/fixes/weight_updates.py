"""Gives the drafter only the weight updates that are meant for it.

SGLang loads every update into the target and the drafter alike, which suits a drafter that is part
of the target's checkpoint. Any other would get the target's tensors of the same names. So such a
drafter is updated only under `"selector": "draft"`. This goes when SGLang tells the two apart.
"""

from collections.abc import Callable
from typing import Any

from sglang_hspark.hooks import Hook


def after_each_update(function: Callable[..., None]) -> list[Hook]:
    """Hooks for every way in which a model's weights change."""
    updater = "srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
    updates = (
        "update_weights_from_disk",
        "update_weights_from_tensor",
        "update_weights_from_ipc",
        "load_weights_from_distributed",
        "end_weight_update",
    )
    return [Hook(f"{updater}.{update}", "after", function) for update in updates]


def _select(original: Callable[[Any, str], Any], updater: Any, selector: str = "all") -> Any:
    if selector == "all" and not updater.draft_worker.drafter.shares_checkpoint:
        selector = "target"
    return original(updater, selector)


def _refresh(_: Any, updater: Any, *args: Any, **kwargs: Any) -> None:
    if drafter := getattr(updater.get_model_runner(), "hspark_drafter", None):
        drafter.refresh()


_MANAGER = "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
HOOKS = [Hook(f"{_MANAGER}._select_runners", "around", _select), *after_each_update(_refresh)]
