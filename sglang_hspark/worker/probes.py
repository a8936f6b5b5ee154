"""Times whole decode steps at start-up, on requests that exist for nothing else.

They read their context from all over the empty KV pool, as real ones would, and write to slot 0,
which SGLang keeps for padding. Their history is random tokens that come round again: a copy fills
the tier, with rows that differ enough to wake an MoE's experts.
"""

import time
from array import array
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.dspark_components.dspark_draft import make_next_draft_input

from sglang_hspark.cost.curve import CostCurve, Experts, Load
from sglang_hspark.cost.measure import SHORT, Limits, measure_curve
from sglang_hspark.policy.tiers import tiers_up_to
from sglang_hspark.wishes import Wishes

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

GPU_STEPS = 4  # the host prepares a step while the last one runs, so a few go back to back
PAIRS = 9  # of steps, that show what resting saves
MATCH = 64  # tokens that have come round again, at the least
COMMON_TOKENS = 8192  # vocabularies begin with their commonest tokens


def _batch(worker: "HybridSparkWorker", anchors: torch.Tensor, context: int) -> ScheduleBatch:
    runner, size = worker.model_runner, len(anchors)
    batch = ScheduleBatch.init_new(
        reqs=[Req(str(i), "", array("q", [0]), SamplingParams(temperature=0)) for i in range(size)],
        req_to_token_pool=runner.req_to_token_pool,
        token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
        tree_cache=None,
        model_config=runner.model_config,
        enable_overlap=True,
        spec_algorithm=runner.spec_algorithm,
    )
    ones = torch.ones_like(anchors)
    batch.forward_mode = ForwardMode.DECODE
    batch.req_pool_indices, batch.seq_lens = ones.cumsum(0), ones * context
    batch.sampling_info = SamplingBatchInfo.from_schedule_batch(
        batch, runner.model_config.vocab_size
    )
    batch.spec_info = make_next_draft_input(bonus_tokens=anchors, new_seq_lens=batch.seq_lens)
    batch.spec_info.nxt_kv_lens_cpu = torch.full((size,), context + worker.width)
    batch.spec_info.nxt_kv_lens_sum = size * (context + worker.width)
    return batch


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


def _spread(worker: "HybridSparkWorker", slots: torch.Tensor) -> None:
    """Fills `slots` [requests, context] of the slot table, in whole pages."""
    pools, page = [each.token_to_kv_pool for each in worker.runners], worker.model_runner.page_size
    if not any(pool.post_capture_active for pool in pools):  # else it has no memory yet
        whole = slots[:, : slots.shape[1] // page * page]
        places = torch.arange(whole.numel(), device=slots.device).view(whole.shape)
        whole.copy_(places % (min(pool.size for pool in pools) // page * page))


def _time_step(worker: "HybridSparkWorker", load: Load) -> float:
    policy, device = worker.policy, torch.device(worker.device)
    synchronize = torch.get_device_module(device).synchronize
    rows, context = range(1, load.requests + 1), load.context // load.requests
    anchors, slots = _admit(worker, load), worker.stages.table[1:][: len(rows)]
    lengths = policy.history.length.clone()
    steps = 1 if device.type == "cpu" else GPU_STEPS
    batches = [_batch(worker, anchors, context) for _ in range(steps)]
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


def measure(worker: "HybridSparkWorker", tier_tokens: int, experts: Experts | None) -> CostCurve:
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
    )
    curve = measure_curve(lambda load: _time_step(worker, load), limits, experts)
    if worker.verifies_in_graphs:
        return curve
    lightest = Load(1, 1, min(SHORT, limits.context), drafts=False)
    resting = lightest._replace(rests=True)
    saved = [_time_step(worker, lightest) - _time_step(worker, resting) for _ in range(PAIRS)]
    lookup_ms = float(np.clip(np.median(saved), 0, 0.9 * curve.base_ms))
    return msgspec.structs.replace(curve, lookup_ms=round(lookup_ms, 3))
