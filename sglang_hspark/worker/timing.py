"""Times whole decode steps at start-up, on requests that exist for nothing else.

Their rows of the slot table are still zeros, so they write to slot 0 of the KV pool, which SGLang
keeps for padding. Their history is one token repeated, so there is always a copy to fill the tier.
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

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.cost.measure import measure_curve
from sglang_hspark.options import options_of
from sglang_hspark.policy.policy import Plan

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

CONTEXT = 256
CPU_ROWS = 256  # wider steps would take seconds each
GPU_STEPS = 4
GRAPH_TIER_ROWS = 8


def _batch(worker: "HybridSparkWorker", size: int, context: int) -> ScheduleBatch:
    runner = worker.model_runner
    batch = ScheduleBatch.init_new(
        reqs=[Req(str(i), "", array("q", [0]), SamplingParams(temperature=0)) for i in range(size)],
        req_to_token_pool=runner.req_to_token_pool,
        token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
        tree_cache=None,
        model_config=runner.model_config,
        enable_overlap=True,
        spec_algorithm=runner.spec_algorithm,
    )
    zeros = torch.zeros(size, dtype=torch.int64, device=worker.device)
    batch.forward_mode = ForwardMode.DECODE
    batch.req_pool_indices, batch.seq_lens = (zeros + 1).cumsum(0), zeros + context
    batch.sampling_info = SamplingBatchInfo.from_schedule_batch(
        batch, runner.model_config.vocab_size
    )
    batch.spec_info = make_next_draft_input(bonus_tokens=zeros, new_seq_lens=batch.seq_lens)
    batch.spec_info.nxt_kv_lens_cpu = torch.full((size,), context + worker.width)
    batch.spec_info.nxt_kv_lens_sum = size * (context + worker.width)
    return batch


class StepCosts:
    """Keeps the policy's curve. Made at the end of start-up, on the stream that steps run on."""

    def __init__(self, worker: "HybridSparkWorker") -> None:
        curve = options_of(worker.server_args).cost_curve or time_steps(worker)
        if worker.verifies_in_graphs:
            curve = msgspec.structs.replace(curve, tier_tokens=GRAPH_TIER_ROWS)
        worker.policy.curve = curve

    def note_prefill(self) -> None:
        """A prefill is about to run."""

    def before_step(self, batch: ScheduleBatch) -> None:
        """A decode step is about to be planned."""

    def after_step(self, plan: Plan) -> None:
        """All of its device work has been launched."""


def time_steps(worker: "HybridSparkWorker") -> CostCurve:
    """Rank 0's curve, on every rank."""
    policy, device = worker.policy, torch.device(worker.device)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()  # the pools were filled on another stream
    shape, most_requests = policy.shape, worker.model_runner.max_running_requests
    context = min(CONTEXT, shape.context // 2)
    # On a GPU the host prepares a step while the last one runs, so a few go back to back.
    steps, widest = (1, CPU_ROWS) if device.type == "cpu" else (GPU_STEPS, shape.row_cap)

    def time_step(requests: int, tier: int) -> float:
        batches = [_batch(worker, requests, context) for _ in range(steps)]
        rows = range(1, requests + 1)
        for row in rows:
            policy.admit(row, [0] * context, batches[0].spec_info.bonus_tokens[0], shape.context)
        synchronize()
        start = time.perf_counter()
        for batch in batches:
            worker.step(policy.plan(rows, tier), batch)
        synchronize()
        return 1e3 * (time.perf_counter() - start) / steps

    tiers = worker.tiers if worker.verifies_in_graphs else np.arange(1, shape.row_cap + 1)
    curve = measure_curve(time_step, tiers[tiers <= widest], worker.width, most_requests)
    return get_parallel().tp_group.broadcast_object(curve, src=0)
