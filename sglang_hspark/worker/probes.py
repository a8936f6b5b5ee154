"""Times whole decode steps at start-up, on requests that exist for nothing else.

They read their context from all over the empty KV pool, as real ones would, and write to slot 0,
which SGLang keeps for padding. Their history is random tokens that come round again: a copy fills
the tier, with rows that differ enough to wake an MoE's experts.
"""

import time
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel

from sglang_hspark.cost.curve import CostCurve, Experts, Load, Window
from sglang_hspark.cost.measure import SHORT, Limits, measure_curve
from sglang_hspark.policy.tiers import tiers_up_to
from sglang_hspark.wishes import Wishes
from sglang_hspark.worker.dummy_batch import dummy_batch

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

GPU_STEPS = 4  # the host prepares a step while the last one runs, so a few go back to back
PAIRS = 9  # of steps, that show what resting saves
MATCH = 64  # tokens that have come round again, at the least
COMMON_TOKENS = 8192  # vocabularies begin with their commonest tokens


def _admit(worker: "HybridSparkWorker", load: Load) -> torch.Tensor:
    """Into the pool's rows from 1 on. Returns their anchors."""
    shape, requests, context = worker.policy.shape, load.requests, load.context // load.requests
    wishes = Wishes(copy=load.filled > requests)
    length = max(context, min(worker.width + MATCH, shape.context // 2))
    period = max(min(worker.width, length - MATCH), length // 8, 1)
    rounds = np.random.default_rng(0).integers(min(shape.vocab, COMMON_TOKENS), size=period)
    texts = [np.resize((rounds + 97 * row) % shape.vocab, length) for row in range(requests)]
    anchors = torch.tensor([int(text[-1]) for text in texts], device=worker.device)
    for row, text in enumerate(texts):
        worker.policy.admit(row + 1, text[:-1].tolist(), anchors[row], shape.context, wishes)
    return anchors


def _kv_tokens(worker: "HybridSparkWorker") -> int:
    """The slots that every KV pool has. Where all of a model's layers have a sliding window, its
    pool gives a `size` of 0, which is that of its part for full attention."""
    sizes = [each.token_to_kv_pool.size for each in worker.runners]
    return min(filter(None, [*sizes, worker.model_runner.max_total_num_tokens]))


def _spread(worker: "HybridSparkWorker", slots: torch.Tensor) -> None:
    """Fills `slots` [requests, context] of the slot table, in whole pages."""
    pools, page = [each.token_to_kv_pool for each in worker.runners], worker.model_runner.page_size
    if not any(pool.post_capture_active for pool in pools):  # else it has no memory yet
        whole = slots[:, : slots.shape[1] // page * page]
        places = torch.arange(whole.numel(), device=slots.device).view(whole.shape)
        whole.copy_(places % (_kv_tokens(worker) // page * page))


def _time_step(worker: "HybridSparkWorker", load: Load) -> float:
    policy, device = worker.policy, torch.device(worker.device)
    synchronize = torch.get_device_module(device).synchronize
    rows, context = range(1, load.requests + 1), load.context // load.requests
    anchors, slots = _admit(worker, load), worker.stages.table[1:][: len(rows)]
    lengths = policy.history.length.clone()
    steps = 1 if device.type == "cpu" else GPU_STEPS
    batches = [
        dummy_batch(worker.model_runner, anchors, [context] * len(rows)) for _ in range(steps)
    ]
    _spread(worker, slots[:, :context])
    synchronize()
    start = time.perf_counter()
    for batch in batches:
        # The target rejects the copy, which must not put off the next step.
        policy.reset()
        policy.history.length.copy_(lengths)
        plan = policy.plan(rows, load.tier)._replace(drafts=load.drafts, rests=load.rests)
        worker.step(policy.adopt(plan), batch)
    synchronize()
    ms = 1e3 * (time.perf_counter() - start) / steps
    worker.verifier.catch_up()
    slots[:, :context].zero_()
    return get_parallel().tp_group.broadcast_object(ms, src=0)


def measure(
    worker: "HybridSparkWorker", tier_tokens: int, experts: Experts | None, window: Window | None
) -> CostCurve:
    """Every rank runs the same steps, and is told rank 0's times."""
    shape = worker.policy.shape
    torch.get_device_module(worker.device).synchronize()  # the pools were filled on another stream
    limits = Limits(
        tiers=tiers_up_to(shape.row_cap, tier_tokens),
        width=worker.width,
        requests=worker.model_runner.max_running_requests,
        context=max(shape.context - worker.width - 1, shape.context // 2),
        drafter=shape.drafter,
        skips_empty_rows=worker.device == "cpu",
        kv_tokens=_kv_tokens(worker),
    )
    curve = measure_curve(lambda load: _time_step(worker, load), limits, experts, window)
    if worker.verifies_in_graphs:
        return curve
    lightest = Load(1, 1, min(SHORT, limits.context), drafts=False)
    resting = lightest._replace(rests=True)
    saved = [_time_step(worker, lightest) - _time_step(worker, resting) for _ in range(PAIRS)]
    lookup_ms = float(np.clip(np.median(saved), 0, 0.9 * curve.base_ms))
    return msgspec.structs.replace(curve, lookup_ms=round(lookup_ms, 3))
