"""Makes a seeded draw depend on its own request alone, and lets it have a min-p.

SGLang hashes a token's id when no request in the batch has a filter, and its rank otherwise. And a
min-p beside a seed ends the server. This goes when its sampler has neither fault.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

from sglang.srt.layers.sampler import sampling_from_probs_torch
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from torch import Tensor

from sglang_hspark.hooks import Hook
from sglang_hspark.stages.sampling import above_min_p


def _as_if_alone(
    original: Callable[..., tuple[Tensor, Any]],
    sampler: Any,
    probs: Tensor,
    info: Any,
    positions: Tensor,
    unfiltered: bool,
) -> tuple[Tensor, Any]:
    if info.sampling_seed is None or unfiltered:
        return original(sampler, probs, info, positions, unfiltered)
    by_id = sampling_from_probs_torch(probs, info.sampling_seed, positions)
    # Min-p cuts a tail, so to cut it first moves no other filter.
    info, probs = copy(info), probs * above_min_p(probs, info.min_ps)
    info.need_min_p_sampling = False
    by_rank, masks = original(sampler, probs, info, positions, unfiltered)
    filtered = (info.top_ks != TOP_K_ALL) | (info.top_ps != 1) | (info.min_ps > 0)
    return by_rank.where(filtered, by_id), masks


HOOKS = [Hook("srt.layers.sampler.Sampler._sample_from_probs", "around", _as_if_alone)]
