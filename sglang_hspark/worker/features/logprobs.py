"""Logprobs of the target tokens, in the [batch, width] layout that the scheduler reads.

A request emits a prefix of those. Only the few values asked for are spread out to that
layout, never the whole vocabulary.
"""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.utils.common import async_d2h, async_h2d
from torch import Tensor

from hspark_kernels.pack import Rows


class Logprobs:
    """Is shown a tier's rows in order, some at a time."""

    def __init__(self, batch: ScheduleBatch, start: Tensor, width: int) -> None:
        self._batch, self._seen = batch, 0
        self._rows = start[:, None] + torch.arange(width, device=start.device)
        self._top = max([0, *(batch.top_logprobs_nums or ())])  # a count below 0 asks for none
        self._parts: list[tuple[Tensor, ...]] = []
        self._ids = [
            async_h2d(ids or [], dtype=torch.int64, device=start.device)
            for ids in batch.token_ids_logprobs
        ] if any(ids is not None for ids in batch.token_ids_logprobs or []) else []  # fmt: skip
        self._of_ids = [ids.new_zeros(width, len(ids), dtype=torch.float32) for ids in self._ids]

    def note(self, logits: Tensor, rows: Rows, target_tokens: Tensor) -> None:
        if not envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
            logits = logits / self._batch.sampling_info.temperatures[rows.request]
        logprobs = logits.log_softmax(-1).clamp_(min=torch.finfo(logits.dtype).min)
        chosen = logprobs.gather(1, target_tokens[:, None])[:, 0]
        self._parts.append((chosen, *logprobs.topk(self._top)))
        # A row that has yet to come gets a wrong value now, and the right one then.
        here = self._rows[..., None] - self._seen
        for own, ids, values in zip(here, self._ids, self._of_ids, strict=False):
            found = logprobs[own.clamp(0, len(logits) - 1), ids]
            torch.where(own >= 0, found, values, out=values)
        self._seen += len(logits)

    def attach(self, output: Any) -> None:
        rows = self._rows.clamp(max=self._seen - 1)
        chosen, *tops = (torch.cat(part)[rows] for part in zip(*self._parts, strict=True))
        output.next_token_logprobs = chosen
        # These are copied ahead of the event that the scheduler waits on. The patch `logprobs` then
        # reads only the rows that each request emitted.
        output.hspark_logprobs = *map(async_d2h, tops), [*map(async_d2h, self._of_ids)]
