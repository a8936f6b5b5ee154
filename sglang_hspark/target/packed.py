"""A target that verifies chains of uneven length, packed end to end.

Stock DSpark spreads the results out again, to batch x width x vocabulary. Ours stay packed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from hspark_kernels.pack import QueryOffsets, Rows
from sglang_hspark.attention.layout import layout_of
from sglang_hspark.target.base import BaseTarget
from sglang_hspark.target.interface import HiddenReader, verifying_backend
from sglang_hspark.target.memory import logits_dtype
from sglang_hspark.target.runners import TierRunner


class PackedTarget(BaseTarget):
    def __init__(self, worker: Any, width: int, read_hidden: HiddenReader) -> None:
        super().__init__(worker, width, read_hidden)
        self.logits_dtype = logits_dtype(self.runner.model, self.runner.dtype)

    def prepare_graphs(self, tiers: Sequence[int], query_offsets: QueryOffsets) -> None:
        self._capture_with(
            partial(TierRunner, tiers=tiers, query_offsets=query_offsets, dtype=self.logits_dtype)
        )

    def verify(
        self, batch: ScheduleBatch, rows: Rows, query_offsets: QueryOffsets, width: int
    ) -> GenerationBatchResult:
        zeroes = getattr(verifying_backend(self.runner), "zeroes_unused_rows", False)
        if not (self.graphs or zeroes):
            # Outside graphs, SGLang's own backends leave the tier's unused rows unwritten, and an
            # MoE router or an FP8 scale would read them. So we wait for the count, as they do.
            rows = rows.first(int(query_offsets.start[-1]))
        layout = layout_of(query_offsets, len(batch.reqs), len(rows.slot))
        unknown = None, None  # only the device has the chains' lengths
        return self._forward(batch, rows, self.width, unknown, layout)
