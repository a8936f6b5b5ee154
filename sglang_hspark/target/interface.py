"""What the worker asks of the target."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from hspark_kernels.pack import QueryOffsets, Rows

# Is given a pass's hidden states, with its rows' KV slots and positions.
HiddenReader = Callable[[Tensor, Tensor, Tensor], None]


class Target(Protocol):
    runner: Any  # SGLang's model runner
    width: int  # the most rows that a request has in a step
    logits_dtype: torch.dtype

    def prepare_graphs(self, tiers: Sequence[int], query_offsets: QueryOffsets) -> None:
        """Called before SGLang captures the target. A graph reads `query_offsets` by address."""

    def finish_graphs(self) -> None:
        """Called once SGLang has captured it, or has not."""
        return

    @property
    def graphs(self) -> Any:
        """Their runner, with its `tiers` and `logits`. None unless they are captured."""

    def verify(
        self, batch: ScheduleBatch, rows: Rows, query_offsets: QueryOffsets, width: int
    ) -> GenerationBatchResult:
        """Gives logits for the tier's `rows`, or at least for those that hold a token. `width` is
        the plan's."""

    def commit(self, batch: ScheduleBatch, accept_lengths: Tensor) -> None:
        """Moves any recurrent state on by the accepted rows. A rejected row's KV needs no undoing:
        the next step writes its slot before anything reads it."""
        return


def verifying_backend(runner: Any) -> Any:
    """A model runner's attention backend, or the part of it that attends in verify passes."""
    backend = getattr(runner.attn_backend, "full_attn_backend", runner.attn_backend)
    if isinstance(backend, HybridAttnBackend):
        return backend._select_backend(ForwardMode.TARGET_VERIFY)
    return backend
