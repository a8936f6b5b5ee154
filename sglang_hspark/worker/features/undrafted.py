"""Requests that are served without drafts, as what they ask for is known a token at a time: a
custom logit processor, or a sampling mask. Each has one row in a step, its anchor's."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.sampler import apply_custom_logit_processor
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from hspark_kernels.pack import BatchPositions, Rows
from sglang_hspark.stages.interface import Adjuster
from sglang_hspark.stages.sampling import Mode, SamplingParams, support


def is_undrafted(req: Req) -> bool:
    return bool(req.custom_logit_processor or req.return_sampling_mask)


class Anchors:
    """The logits of each request's first row, as plain decoding would hand them to its sampler."""

    def __init__(self, logits: Tensor, rows: Rows, start: Tensor, adjusters: Sequence[Adjuster]):
        self._logits = logits[start].float()
        for adjust in adjusters:
            adjust(self._logits, Rows(*(field[start] for field in rows)))

    def process(self, batch: ScheduleBatch, positions: BatchPositions) -> Adjuster:
        """Runs the custom processors. They may read a request's output, which under overlap
        scheduling lacks the anchor, so this waits for the device to lend it."""
        info, lent = batch.sampling_info, []
        anchors = zip(batch.reqs, positions.before.tolist(), positions.anchor.tolist(), strict=True)
        for req, position, anchor in anchors:
            if req.custom_logit_processor and req.seqlen == position:
                req.output_ids.append(anchor)
                lent.append(req)
        apply_custom_logit_processor(self._logits, info)
        for req in lent:
            req.output_ids.pop()

        def adjust(logits: Tensor, rows: Rows) -> None:
            torch.where(rows.offset[:, None] == 0, self._logits[rows.request], logits, out=logits)

        return adjust

    def masks(self, info: Any, acceptance: AcceptResult) -> Any:
        mode, params, probs = Mode.of(info), SamplingParams.of(info), None
        if mode is not Mode.GREEDY:
            probs = (self._logits / info.temperatures).softmax(-1)
            probs *= support(probs, params, mode)
            probs = (probs / probs.sum(-1, keepdim=True))[:, None]
        capture = SpeculativeSamplingMaskCapture(
            target_probs=probs,
            batch_indices=info.sampling_mask_batch_indices,
            max_top_k=max(info.sampling_mask_top_ks),
            greedy_mask=params.top_k <= 1,
            support_capture_indices=info.sampling_support_logprobs_capture_indices,
        )
        return capture.build_output(
            out_tokens=acceptance.tokens[:, :1], commit_lens=acceptance.length
        )
