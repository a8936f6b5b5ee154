"""A target that verifies chains of uneven length, packed end to end.

Stock DSpark spreads the results out again, to batch x width x vocabulary. Ours stay packed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.speculative.dflash_info import DFlashVerifyInput

from hspark_kernels.pack import QueryOffsets, Rows
from sglang_hspark.attention.layout import layout_of
from sglang_hspark.target.interface import HiddenReader, Target, verifying_backend
from sglang_hspark.target.memory import FAST_COLLECTIVE_ROWS, logits_dtype
from sglang_hspark.target.tier_runner import TierRunner


class PackedTarget(Target):
    def __init__(self, worker: Any, width: int, read_hidden: HiddenReader) -> None:
        """`worker` is SGLang's, of the target model."""
        self._worker, self._read_hidden = worker, read_hidden
        self.runner, self.width = worker.model_runner, width
        self.logits_dtype: torch.dtype = logits_dtype(self.runner.model, self.runner.dtype)
        # Under tensor parallelism, this buffer would be built for batch x width rows of logits,
        # outside the memory budget. Tiers that do not fit it are gathered by NCCL.
        for module in self.runner.model.modules():
            if (gatherer := getattr(module, "_logits_gatherer", None)) is not None:
                gatherer._max_tokens = min(gatherer._max_tokens, FAST_COLLECTIVE_ROWS)

    def prepare_graphs(self, tiers: Sequence[int], query_offsets: QueryOffsets) -> None:
        runner = self.runner
        runner._decode_cuda_graph_runner_cls = lambda: partial(
            TierRunner, tiers=tiers, query_offsets=query_offsets, dtype=self.logits_dtype
        )
        runner.decode_graph_gather_requirements = partial(
            TierRunner.decode_graph_gather_requirements, runner
        )
        runner.capture_tail_hooks.append(self._end_graph)

    def _end_graph(self, runner: Any, output: Any, batch: Any, tier: int) -> None:
        self._read_hidden(output.hidden_states, batch.out_cache_loc, batch.positions)
        output.hidden_states = None

    @property
    def graphs(self) -> TierRunner | None:
        graphs = self.runner.decode_cuda_graph_runner
        return graphs if isinstance(graphs, TierRunner) else None

    def verify(
        self, batch: ScheduleBatch, rows: Rows, query_offsets: QueryOffsets
    ) -> GenerationBatchResult:
        zeroes = getattr(verifying_backend(self.runner), "zeroes_unused_rows", False)
        if not (self.graphs or zeroes):
            # Outside graphs, SGLang's own backends leave the tier's unused rows unwritten, and an
            # MoE router or an FP8 scale would read them. So we wait for the count, as they do.
            filled = int(query_offsets.start[-1])
            rows = Rows(*(field[:filled] for field in rows))
        result = self._worker.forward_batch_generation(
            batch=None,
            forward_batch=self._forward_batch(batch, rows, query_offsets),
            is_verify=True,
            skip_attn_backend_init=True,
        )
        output = result.logits_output
        if not result.can_run_cuda_graph:
            self._read_hidden(output.hidden_states, rows.slot, rows.position)
        output.hidden_states = None
        return result

    def _forward_batch(self, batch: ScheduleBatch, rows: Rows, query_offsets: QueryOffsets) -> Any:
        plan = self.runner.kv_index_translator.plan(
            req_pool_indices=batch.req_pool_indices,
            seq_lens=batch.seq_lens,
            seq_lens_cpu=batch.spec_info.nxt_kv_lens_cpu,
            write_virtual=rows.slot,
            read_extent=self.width,
        )
        packed = DFlashVerifyInput(
            draft_token=rows.token,
            positions=rows.position,
            draft_token_num=self.width,
            capture_hidden_mode=CaptureHiddenMode.FULL,
            ragged_verify_layout=layout_of(query_offsets, len(batch.reqs), len(rows.slot)),
            kv_loc_plan=plan,
        )
        # The host's lengths lack the chains', which only the device knows.
        on_host = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu, batch.seq_lens_sum, batch.out_cache_loc = None, None, rows.slot
        forward_batch, _ = packed.prepare_for_verify(batch, self._worker)
        batch.seq_lens_cpu, batch.seq_lens_sum = on_host
        return forward_batch
