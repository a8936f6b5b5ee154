"""A target that verifies the same number of rows for every request, as stock SGLang does.

That suits every attention backend, and recurrent layers. A backend is built for one width, so each
of our widths has its own, with its own graphs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify
from torch import Tensor

from hspark_kernels.pack import QueryOffsets, Rows
from sglang_hspark.target.base import BaseTarget
from sglang_hspark.target.interface import HiddenReader
from sglang_hspark.target.runners import EvenRunner


class EvenTarget(BaseTarget):
    logits_dtype = torch.float32

    def __init__(self, worker: Any, widths: Sequence[int], read_hidden: HiddenReader) -> None:
        """SGLang itself builds the backend and the graphs for the last of the rising `widths`."""
        super().__init__(worker, widths[-1], read_hidden)
        self._widths, self._width_in_hand = widths, self.width
        self._narrower: dict[int, tuple[Any, EvenRunner | None]] = {}
        self._is_recurrent = mambaish_config(self.runner.model_config) is not None

    def prepare_graphs(self, tiers: Sequence[int], query_offsets: QueryOffsets) -> None:
        runner, self._build = self.runner, partial(EvenRunner, tiers=tiers)
        self._capture_with(self._build)
        # SGLang replays accepted rows into the state once two more steps might overflow its record
        # of them. Told of steps this wide, it does so at once. So any width may come next, and
        # whatever else reads the state finds it up to date.
        mamba, requests = get_exec().mamba, len(query_offsets.length)
        replays = mamba.enable_linear_replayssm_spec
        told = mamba.linear_replayssm_cache_len // 2 if replays else self.width
        self._chains = torch.arange(requests * told, device=runner.device).view(requests, told)

    def finish_graphs(self) -> None:
        runner, in_graphs = self.runner, self.graphs
        for width in self._widths[:-1]:
            with get_spec().override(speculative_num_draft_tokens=width):
                backend = runner._get_attention_backend(runner.init_new_workspace)
            backend.prefill_attention_backend_str = runner.prefill_attention_backend_str
            backend.decode_attention_backend_str = runner.decode_attention_backend_str
            self._narrower[width] = backend, None
            if in_graphs:
                with self._at(width):
                    self._narrower[width] = backend, self._build(runner)

    @contextmanager
    def _at(self, width: int) -> Iterator[None]:
        runner = self.runner
        own = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._narrower.get(width, own)
        try:
            with get_spec().override(speculative_num_draft_tokens=width):
                yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = own

    def verify(
        self, batch: ScheduleBatch, rows: Rows, query_offsets: QueryOffsets, width: int
    ) -> GenerationBatchResult:
        # The host has the lengths if a backend asks for them. Otherwise it has a bound.
        lengths = batch.spec_info.nxt_kv_lens_cpu, batch.spec_info.nxt_kv_lens_sum
        if (known := batch.seq_lens_cpu) is not None:
            lengths = known + width, batch.seq_lens_sum + len(known) * width
        self._width_in_hand = width
        with self._at(width):
            return self._forward(batch, rows.first(len(batch.reqs) * width), width, lengths, None)

    def commit(self, batch: ScheduleBatch, accept_lengths: Tensor) -> None:
        if self._is_recurrent:
            chains = self._chains[: len(accept_lengths)]
            with self._at(self._width_in_hand):
                commit_mamba_states_after_verify(
                    self._worker, batch, accept_lengths, chains, chains.shape[1]
                )
