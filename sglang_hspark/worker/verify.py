"""The target's forward pass over the packed rows of a tier.

Stock DSpark spreads the results out again, to batch x width x vocabulary. Ours stay packed.
"""

from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.speculative.dspark.dspark_verify_window import RaggedVerifyWindow
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative.dspark_components.dspark_verify import (
    TargetVerifyExecutor,
    TargetVerifyResult,
)

from hspark_kernels.pack import Extents, Rows
from sglang_hspark.worker.tier_runner import TierRunner, layout_of


def verifying_backend(runner: Any) -> Any:
    """Its attention backend, or the one of its two that takes verify passes."""
    backend = runner.attn_backend
    if isinstance(backend, HybridAttnBackend):
        return backend._select_backend(ForwardMode.TARGET_VERIFY)
    return backend


class Verifier(TargetVerifyExecutor):
    def __init__(self, target_worker: Any, kv_injector: Any, tp_sync: Any, width: int) -> None:
        super().__init__(
            target_worker=target_worker,
            gamma=width - 1,
            verify_num_draft_tokens=width,
            model_runner=target_worker.model_runner,
            kv_injector=kv_injector,
            tp_sync=tp_sync,
        )

    def prepare_graphs(self, tiers: list[int], extents: Extents, dtype: torch.dtype) -> None:
        """Before SGLang captures the target: have it do so by our tiers."""
        runner = self.model_runner
        runner._decode_cuda_graph_runner_cls = lambda: partial(
            TierRunner, tiers=tiers, extents=extents, dtype=dtype
        )
        runner.decode_graph_gather_requirements = partial(
            TierRunner.decode_graph_gather_requirements, runner
        )
        runner.capture_tail_hooks.append(
            lambda _, output, batch, tier: self._teach(output, batch.out_cache_loc, batch.positions)
        )

    def run(self, batch: ScheduleBatch, rows: Rows, extents: Extents) -> TargetVerifyResult:
        plan = self.model_runner.kv_index_translator.plan(
            req_pool_indices=batch.req_pool_indices,
            seq_lens=batch.seq_lens,
            seq_lens_cpu=batch.spec_info.nxt_kv_lens_cpu,
            write_virtual=rows.slot,
            read_extent=self.verify_num_draft_tokens,
        )
        # Given lengths on the host, SGLang would wait for the chains' lengths to add to them.
        on_host = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu = batch.seq_lens_sum = None
        result = self._run_ragged(
            batch=batch,
            layout=layout_of(extents, len(batch.reqs), len(rows.slot)),
            ragged_window=RaggedVerifyWindow(rows.position, rows.slot, rows.token, None),
            sampling_info=batch.sampling_info,
            kv_loc_plan=plan,
        )
        batch.seq_lens_cpu, batch.seq_lens_sum = on_host
        if not result.can_run_cuda_graph:
            self._teach(result.logits_output, rows.slot, rows.position)
        return result

    def _teach(self, output: Any, slots: torch.Tensor, positions: torch.Tensor) -> None:
        """The drafter gets every row's hidden state. Those of rejected rows land past the
        request's end, where the next step writes before anything reads."""
        if self.kv_injector is not None:
            self.kv_injector.inject_target_hidden(
                target_hidden=output.hidden_states, cache_loc=slots, positions=positions
            )
        output.hidden_states = None
