"""The target's forward pass over the packed rows of a tier.

Stock DSpark spreads the results out again, to batch x width x vocabulary. Ours stay packed.
"""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.speculative.dflash_info import DFlashVerifyInput

from hspark_kernels.pack import Extents, Rows
from sglang_hspark.worker.tier_runner import TierRunner, layout_of


def verifying_backend(runner: Any) -> Any:
    """Its attention backend, or the one of its two that takes verify passes."""
    backend = runner.attn_backend
    if isinstance(backend, HybridAttnBackend):
        return backend._select_backend(ForwardMode.TARGET_VERIFY)
    return backend


class Verifier:
    def __init__(self, target_worker: Any, kv_injector: Any, width: int) -> None:
        """`kv_injector` is the drafter's, if there is one."""
        self.target_worker, self.model_runner = target_worker, target_worker.model_runner
        self.kv_injector, self.width = kv_injector, width
        self._untaught: list[tuple[torch.Tensor, ...]] = []

    def prepare_graphs(self, tiers: list[int], extents: Extents, dtype: torch.dtype) -> None:
        """Before SGLang captures the target: have it do so by our tiers."""
        runner = self.model_runner
        runner._decode_cuda_graph_runner_cls = lambda: partial(
            TierRunner, tiers=tiers, extents=extents, dtype=dtype
        )
        runner.decode_graph_gather_requirements = partial(
            TierRunner.decode_graph_gather_requirements, runner
        )
        runner.capture_tail_hooks.append(self._teach_in_graph)

    def _teach_in_graph(self, runner: Any, output: Any, batch: Any, tier: int) -> None:
        self._teach(output.hidden_states, batch.out_cache_loc, batch.positions)
        output.hidden_states = None

    def run(
        self, batch: ScheduleBatch, rows: Rows, extents: Extents, teach_later: bool
    ) -> GenerationBatchResult:
        plan = self.model_runner.kv_index_translator.plan(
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
            ragged_verify_layout=layout_of(extents, len(batch.reqs), len(rows.slot)),
            kv_loc_plan=plan,
        )
        # The host's lengths lack the chains', which only the device knows.
        on_host = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu, batch.seq_lens_sum, batch.out_cache_loc = None, None, rows.slot
        forward_batch, _ = packed.prepare_for_verify(batch, self.target_worker)
        batch.seq_lens_cpu, batch.seq_lens_sum = on_host
        result = self.target_worker.forward_batch_generation(
            batch=None, forward_batch=forward_batch, is_verify=True, skip_attn_backend_init=True
        )
        output = result.logits_output
        if teach_later and self.kv_injector is not None:
            lesson = output.hidden_states, rows.slot, rows.position
            self._untaught.append(tuple(each.clone() for each in lesson))
        elif not result.can_run_cuda_graph:
            self._teach(output.hidden_states, rows.slot, rows.position)
        output.hidden_states = None
        return result

    def catch_up(self) -> bool:
        """Teaches the drafter the steps that were put off, if any, all at once. They are of one
        batch, so no slot of theirs has been written since, if this comes before any other pass."""
        lessons, self._untaught = self._untaught, []
        if lessons:
            self._teach(*map(torch.cat, zip(*lessons, strict=True)))
        return bool(lessons)

    def _teach(self, hidden: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> None:
        """The drafter gets every row's hidden state. Those of rejected rows land past the
        request's end, where the next step writes before anything reads."""
        if self.kv_injector is not None:
            self.kv_injector.inject_target_hidden(
                target_hidden=hidden, cache_loc=slots, positions=positions
            )
