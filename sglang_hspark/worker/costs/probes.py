"""Times whole decode steps at start-up, on requests that exist for nothing else.

They read their context from all over the empty KV pool, as real ones would, and write to slot 0,
which SGLang keeps for padding. Their history is random tokens that come round again: a copy fills
the tier, with rows that differ enough to wake an MoE's experts.
"""

import time
from functools import partial

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel

from sglang_hspark.cost.curve import CostCurve, Experts, Load, Window
from sglang_hspark.cost.measure import Limits, measure_curve
from sglang_hspark.policy.tiers import tiers_up_to
from sglang_hspark.worker.dummy_batch import dummy_batch
from sglang_hspark.worker.step import Decoder

GPU_STEPS = 4  # the host prepares a step while the last one runs, so a few go back to back
MATCH = 64  # tokens that have come round again, at the least
COMMON_TOKENS = 8192  # vocabularies begin with their commonest tokens


def _admit(decoder: Decoder, load: Load) -> torch.Tensor:
    """At the pool's indices from 1 on. Returns their anchors."""
    shape, requests, context = decoder.policy.shape, load.requests, load.context // load.requests
    length = max(context, min(decoder.target.width + MATCH, shape.context // 2))
    period = max(min(decoder.target.width, length - MATCH), length // 8, 1)
    rounds = np.random.default_rng(0).integers(min(shape.vocab, COMMON_TOKENS), size=period)
    texts = [np.resize((rounds + 97 * at) % shape.vocab, length) for at in range(requests)]
    anchors = torch.tensor([int(text[-1]) for text in texts], device=decoder.device)
    for at, text in enumerate(texts):
        decoder.policy.admit(at + 1, text[:-1].tolist(), anchors[at], shape.context)
    return anchors


def _kv_tokens(decoder: Decoder) -> int:
    """The slots that every KV pool has. Where all of a model's layers have a sliding window, its
    pool gives a `size` of 0, which is that of its part for full attention."""
    sizes = [pool.size for pool in decoder.kv_pools]
    return min(filter(None, [*sizes, decoder.target.runner.max_total_num_tokens]))


def _spread(decoder: Decoder, slots: torch.Tensor) -> None:
    """Fills `slots` [requests, context] of the slot table, in whole pages."""
    pools, page = decoder.kv_pools, decoder.target.runner.page_size
    if not any(pool.post_capture_active for pool in pools):  # else it has no memory yet
        whole = slots[:, : slots.shape[1] // page * page]
        spread = torch.arange(whole.numel(), device=slots.device).view(whole.shape)
        whole.copy_(spread % (_kv_tokens(decoder) // page * page))


def _time_step(decoder: Decoder, load: Load) -> float:
    policy, device = decoder.policy, decoder.device
    synchronize = torch.get_device_module(device).synchronize
    pool_indices, context = range(1, load.requests + 1), load.context // load.requests
    anchors, slots = _admit(decoder, load), decoder.buffers.table[1:][: len(pool_indices)]
    lengths = policy.history.length.clone()
    steps = 1 if device.type == "cpu" else GPU_STEPS
    batches = [
        dummy_batch(decoder.target.runner, anchors, [context] * len(pool_indices))
        for _ in range(steps)
    ]
    _spread(decoder, slots[:, :context])
    synchronize()
    start = time.perf_counter()
    for batch in batches:
        # The target rejects the copy, which must not put off the next step.
        policy.reset()
        policy.history.length.copy_(lengths)
        plan = policy.plan(pool_indices, load.tier)._replace(drafts=load.drafts)
        decoder.step(plan, batch)
    synchronize()
    ms = 1e3 * (time.perf_counter() - start) / steps
    slots[:, :context].zero_()
    return get_parallel().tp_group.broadcast_object(ms, src=0)


def measure(
    decoder: Decoder, tier_tokens: int, experts: Experts | None, window: Window | None
) -> CostCurve:
    """Every rank runs the same steps, and is told rank 0's times."""
    shape = decoder.policy.shape
    torch.get_device_module(decoder.device).synchronize()  # the pools were filled on another stream
    limits = Limits(
        tiers=tiers_up_to(shape.row_cap, tier_tokens),
        width=decoder.target.width,
        requests=decoder.target.runner.max_running_requests,
        context=max(shape.context - decoder.target.width - 1, shape.context // 2),
        drafter=decoder.drafter.passes > 0,
        kv_tokens=_kv_tokens(decoder),
        widths=shape.widths,
    )
    return measure_curve(partial(_time_step, decoder), limits, experts, window)
