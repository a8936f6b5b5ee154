"""A decode batch that no scheduler made, for the steps that run at start-up."""

from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.utils.common import require_mlp_sync


def dummy_batch(runner: Any, anchors: torch.Tensor, contexts: Sequence[int]) -> ScheduleBatch:
    """Greedy requests at pool indices from 1 on, with so many tokens before their `anchors`."""
    greedy = SamplingParams(temperature=0)
    batch = ScheduleBatch.init_new(
        reqs=[Req(str(at), "", array("q", [0]), greedy) for at in range(len(anchors))],
        req_to_token_pool=runner.req_to_token_pool,
        token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
        tree_cache=None,
        model_config=runner.model_config,
        enable_overlap=True,
        spec_algorithm=runner.spec_algorithm,
    )
    lengths = torch.tensor(contexts)
    batch.multimodal_inputs = [None] * len(anchors)
    if require_mlp_sync():  # as the scheduler finds for each batch
        batch.global_num_tokens = batch.global_num_tokens_for_logprob = [len(anchors)]
        batch.can_run_decode_cuda_graph = True
    batch.forward_mode = ForwardMode.DECODE
    batch.req_pool_indices = torch.ones_like(anchors).cumsum(0)
    batch.seq_lens = lengths.to(anchors.device)
    batch.sampling_info = SamplingBatchInfo.from_schedule_batch(
        batch, runner.model_config.vocab_size
    )
    batch.spec_info = make_draft_input_v2(bonus_tokens=anchors, new_seq_lens=batch.seq_lens)
    if getattr(runner.attn_backend, "needs_cpu_seq_lens", True):
        batch.seq_lens_cpu, batch.seq_lens_sum = lengths, sum(contexts)
    reach = lengths + get_spec().speculative_num_draft_tokens
    batch.spec_info.nxt_kv_lens_cpu, batch.spec_info.nxt_kv_lens_sum = reach, int(reach.sum())
    if hasattr(runner.req_to_token_pool, "mamba_pool"):
        _give_states(batch, runner.page_size)
    return batch


def _give_states(batch: ScheduleBatch, page_size: int) -> None:
    """Each request's recurrent state lies at its pool index. Its checkpoints go to the padding."""
    indices = batch.req_pool_indices
    batch.req_to_token_pool.req_index_to_mamba_index_mapping[indices] = indices.int()
    batch.tree_cache = SimpleNamespace(page_size=page_size)
    batch.mamba_lazy_spec_track_positions_cpu = [0] * len(indices)
    for req in batch.reqs:
        req.kv.mamba_next_track_idx = 0
