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
from sglang.srt.runtime_context import get_spec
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
        requests = len(query_offsets.length)
        self._chains = torch.arange(requests * self.width, device=runner.device).view(requests, -1)

    def finish_graphs(self) -> None:
        runner, in_graphs, shares = self.runner, self.graphs, self.runner.init_new_workspace
        for width in self._widths[:-1]:
            with get_spec().override(speculative_num_draft_tokens=width):
                backend = runner._get_attention_backend(init_new_workspace=True)
            runner.init_new_workspace = shares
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
        """SGLang keeps room in its record of the state for two steps of the width that it is told.
        The next step may be wider than this one, so it is told the widest."""
        if self._is_recurrent:
            chains = self._chains[: len(accept_lengths)]
            with self._at(self._width_in_hand):
                commit_mamba_states_after_verify(
                    self._worker, batch, accept_lengths, chains, self.width
                )
