"""SGLang's decode graph runner, fitted to our tiers. Its own buffers hold batch x width rows."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

from hspark_kernels.pack import QueryOffsets
from sglang_hspark.attention.layout import graph_batch_size, layout_of


class ChainRunner(DecodeCudaGraphRunner):
    logits: torch.Tensor  # where every graph leaves them, for the largest tier

    def __init__(self, model_runner: Any, tiers: Sequence[int]) -> None:
        self.tiers, self._width = list(tiers), model_runner.decode_num_tokens_per_req()
        super().__init__(model_runner)

    def _next_token_logits_buffer_capacity_rows(self, max_num_tokens: int) -> int:
        return self.model_runner.max_decode_logits_rows()

    def get_spec_info(self, num_tokens: int) -> Any:
        """Chains, whatever the drafter. Under EAGLE, SGLang would capture a tree's mask."""
        layout = self._capture_ragged_verify_layout(num_tokens)
        return DFlashVerifyInput(None, None, self._width, ragged_verify_layout=layout)


class EvenRunner(ChainRunner):
    """A graph for each batch size that fits the largest tier at SGLang's verify width."""

    def __init__(self, model_runner: Any, tiers: Sequence[int]) -> None:
        with envs.SGLANG_RAGGED_VERIFY_MODE.override("static"):
            super().__init__(model_runner, tiers)
        self.logits = self.buffers.next_token_logits_buffer[: tiers[-1]]

    @property
    def capture_bs(self) -> list[int]:
        return self._sizes

    @capture_bs.setter
    def capture_bs(self, sizes: Sequence[int]) -> None:
        """SGLang sets it, and at once sizes its buffers by it."""
        self._sizes = sorted({min(size, self.tiers[-1] // self._width) for size in sizes})


class TierRunner(ChainRunner):
    """A graph for each tier. They read `query_offsets` by address, and leave logits of `dtype`."""

    def __init__(
        self,
        model_runner: Any,
        tiers: Sequence[int],
        query_offsets: QueryOffsets,
        dtype: torch.dtype,
    ) -> None:
        self._query_offsets, self._dtype = query_offsets, dtype
        with envs.SGLANG_RAGGED_VERIFY_MODE.override("compact"):
            super().__init__(model_runner, tiers)

    def _build_ragged_verify_token_buckets(self) -> list[int]:
        """Called just before the buffers are sized."""
        self.max_bs = self._ragged_capture_slots(self.tiers[-1])
        self.disable_padding = False  # that flag is about batch sizes, and binds the drafter
        return self.tiers

    def _ragged_capture_slots(self, num_tokens: int) -> int:
        return graph_batch_size(num_tokens, self.model_runner.max_running_requests, self._width)

    def capture(self) -> None:
        """SGLang captures each batch size at its width. A tier is a batch of width 1."""
        shared = self.buffers.next_token_logits_buffer
        rows, vocab = self.tiers[-1], shared.shape[1]
        self.logits = shared.flatten().view(self._dtype)[: rows * vocab].view(rows, vocab)
        self.buffers.next_token_logits_buffer = self.logits
        self.capture_bs, self.captured_req_width = self.tiers, 1
        super().capture()
        self.buffers.next_token_logits_buffer, self.captured_req_width = shared, self._width

    def _capture_ragged_verify_layout(self, num_tokens: int) -> RaggedVerifyLayout:
        self.captured_req_width = self._width
        sample = super()._capture_ragged_verify_layout(num_tokens)
        self.captured_req_width = 1
        layout = layout_of(self._query_offsets, sample.bs, num_tokens)
        layout.verify_lens.copy_(sample.verify_lens)
        layout.qo_indptr_device.copy_(sample.qo_indptr_device)
        return layout

    def _stage_ragged_verify_layout(self, ragged_layout: Any, graph_size_key: int) -> None:
        """`pack` has already written it where the graphs read."""
