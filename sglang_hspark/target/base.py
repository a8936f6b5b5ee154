"""What the two kinds of target share: SGLang's verify pass, given our rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from torch import Tensor

from hspark_kernels.pack import Rows
from sglang_hspark.target.interface import HiddenReader, Target
from sglang_hspark.target.memory import FAST_COLLECTIVE_ROWS
from sglang_hspark.target.runners import ChainRunner

HostLengths = tuple[Tensor | None, int | None]  # of each request, and their sum


class BaseTarget(Target):
    def __init__(self, worker: Any, width: int, read_hidden: HiddenReader) -> None:
        """`worker` is SGLang's, of the target model."""
        self._worker, self._read_hidden = worker, read_hidden
        self.runner, self.width = worker.model_runner, width
        # Under tensor parallelism, this buffer would be built for batch x width rows of logits,
        # outside the memory budget. Tiers that do not fit it are gathered by NCCL.
        for module in self.runner.model.modules():
            if (gatherer := getattr(module, "_logits_gatherer", None)) is not None:
                gatherer._max_tokens = min(gatherer._max_tokens, FAST_COLLECTIVE_ROWS)

    def _capture_with(self, build: Callable[[Any], ChainRunner]) -> None:
        runner = self.runner
        runner._decode_cuda_graph_runner_cls = lambda: build
        runner.decode_graph_gather_requirements = partial(
            ChainRunner.decode_graph_gather_requirements, runner
        )
        runner.capture_tail_hooks.append(self._end_graph)

    def _end_graph(self, runner: Any, output: Any, batch: Any, tier: int) -> None:
        self._read_hidden(output.hidden_states, batch.out_cache_loc, batch.positions)
        output.hidden_states = None

    @property
    def graphs(self) -> ChainRunner | None:
        graphs = self.runner.decode_cuda_graph_runner
        return graphs if isinstance(graphs, ChainRunner) else None

    def _forward(
        self, batch: ScheduleBatch, rows: Rows, width: int, lengths: HostLengths, layout: Any
    ) -> GenerationBatchResult:
        """The attention backend is told these `lengths` on the host, with the chains in them."""
        plan = self.runner.kv_index_translator.plan(
            req_pool_indices=batch.req_pool_indices,
            seq_lens=batch.seq_lens,
            seq_lens_cpu=batch.spec_info.nxt_kv_lens_cpu,
            write_virtual=rows.slot,
            read_extent=width,
        )
        chains = DFlashVerifyInput(
            rows.token, rows.position, width, ragged_verify_layout=layout, kv_loc_plan=plan
        )
        chains.hspark_requests = rows.request  # for the patch `mrope`
        on_host, batch.out_cache_loc = (batch.seq_lens_cpu, batch.seq_lens_sum), rows.slot
        batch.seq_lens_cpu, batch.seq_lens_sum = lengths
        forward_batch, _ = chains.prepare_for_verify(batch, self._worker)
        batch.seq_lens_cpu, batch.seq_lens_sum = on_host

        result = self._worker.forward_batch_generation(
            batch=None, forward_batch=forward_batch, is_verify=True, skip_attn_backend_init=True
        )
        output = result.logits_output
        if not result.can_run_cuda_graph:
            self._read_hidden(output.hidden_states, rows.slot, rows.position)
        output.hidden_states = None
        return result
