"""Times whole decode steps at start-up, on requests that exist for nothing else.

They all sit in row 0 of the request pool and write to slot 0 of the KV pool, which SGLang keeps
for padding. Their history is one token repeated, so there is always a copy to fill the tier.
"""

import time
from array import array
from typing import TYPE_CHECKING

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.dspark_components.dspark_draft import make_next_draft_input

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.cost.measure import measure_curve
from sglang_hspark.policy.policy import Policy, Shape

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

CONTEXT = 256
_ANY_CURVE = CostCurve(base_ms=1, verify_tokens=[0, 1], verify_ms=[0, 0])  # the tier is dictated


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
    batch.req_pool_indices, batch.seq_lens = zeros, zeros + context
    batch.sampling_info = SamplingBatchInfo.from_schedule_batch(
        batch, runner.model_config.vocab_size
    )
    batch.spec_info = make_next_draft_input(bonus_tokens=zeros, new_seq_lens=batch.seq_lens)
    batch.spec_info.nxt_kv_lens_cpu = torch.full((size,), context + worker.width)
    batch.spec_info.nxt_kv_lens_sum = size * (context + worker.width)
    return batch


def time_steps(worker: "HybridSparkWorker", shape: Shape) -> CostCurve:
    """Rank 0's curve, on every rank."""
    device = torch.device(worker.device)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()  # the pools were filled on another stream
    context = min(CONTEXT, shape.context // 2)
    policy = Policy(shape._replace(pool=1), _ANY_CURVE, device)

    def time_step(requests: int, tier: int) -> float:
        batch = _batch(worker, requests, context)
        policy.admit(0, [0] * context, batch.spec_info.bonus_tokens[0], shape.context)
        synchronize()
        start = time.perf_counter()
        worker.step(policy, policy.plan([0] * requests, tier), batch)
        synchronize()
        return 1e3 * (time.perf_counter() - start)

    curve = measure_curve(time_step, worker.width, worker.model_runner.max_running_requests)
    return get_parallel().tp_group.broadcast_object(curve, src=0)
