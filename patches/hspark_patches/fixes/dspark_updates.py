"""Lets an update of a DSpark drafter's weights take effect.

SGLang wants the whole confidence head in every call, and goes on using copies of the old weights.
This goes when it does neither.
"""

from collections.abc import Callable, Iterator
from inspect import getclosurevars
from typing import Any

from torch import Tensor

from hspark_patches.fixes.weight_updates import after_each_update
from sglang_hspark.hooks import Hook


def _load_part_of_head(
    original: Callable[..., None], model: Any, *, confidence_weights: list[Any], params_dict: Any
) -> None:
    """Only the first load must be whole."""
    if getattr(model, "hspark_is_loaded", False):
        params_dict = {name: params_dict[name] for name, _ in confidence_weights}
    original(model, confidence_weights=confidence_weights, params_dict=params_dict)
    model.hspark_is_loaded = True


def _stacked_weights(model: Any, pool: Any) -> Iterator[Tensor]:
    """The copies through which the drafter writes all its layers' KV at once. It caches them."""
    if bundle := model._fused_kv_write_bundle(pool):
        yield bundle.k_norm_weights
        yield from getclosurevars(bundle.project).nonlocals.values()
    elif stacked := model._stacked_ctx_kv_params():
        yield from stacked.values()


def _restack(_: Any, updater: Any, *args: Any, **kwargs: Any) -> None:
    """In place, as the graphs read the old copies by address."""
    model, pool = updater.get_model(), updater.get_model_runner().token_to_kv_pool
    if not hasattr(model, "_fused_kv_write_cache"):
        return
    old = list(_stacked_weights(model, pool))
    caches = model._fused_kv_write_cache, getattr(model, "_stacked_ctx_kv_cache", False)
    model._fused_kv_write_cache, model._stacked_ctx_kv_cache = None, False
    for stale, fresh in zip(old, _stacked_weights(model, pool), strict=True):
        if isinstance(stale, Tensor):
            stale.data.copy_(fresh.data)
    model._fused_kv_write_cache, model._stacked_ctx_kv_cache = caches


HOOKS = [
    Hook(
        "srt.models.dspark.DSparkDraftMixin._load_confidence_weights", "around", _load_part_of_head
    ),
    *after_each_update(_restack),
]
