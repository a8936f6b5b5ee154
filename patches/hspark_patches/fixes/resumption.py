"""Penalises the token with which a retracted request resumes.

That token comes from a prefill, where SGLang's penalizers have counted none of the output so far.
They must stay so for `features.penalties`, so only this pass's tables change. This goes when they
are rebuilt from the output.
"""

from typing import Any

import torch
from sglang.srt.utils.common import async_h2d

from sglang_hspark.hooks import Hook
from sglang_hspark.worker.features.penalties import penalties_for


def _count_output(result: None, info: Any) -> None:
    batch = info.penalizer_orchestrator.batch
    if info.acc_additive_penalties is None or batch is None or not batch.forward_mode.is_extend():
        return
    for at, req in enumerate(batch.reqs):
        if not req.output_ids:
            continue
        own, added = req.sampling_params, info.acc_additive_penalties[at]
        if len(req.output_ids) >= own.min_new_tokens:
            added.zero_()  # the ban on stop tokens
        output = async_h2d(list(req.output_ids), dtype=torch.int64, device=added.device)
        counts = torch.zeros_like(added).index_add_(0, output, added.new_ones(len(output)))
        strengths = own.frequency_penalty, own.presence_penalty, own.repetition_penalty
        more, scale = penalties_for(counts, *strengths)
        added += more
        if info.acc_scaling_penalties is not None:
            info.acc_scaling_penalties[at] = scale


_INFO = "srt.sampling.sampling_batch_info.SamplingBatchInfo"
HOOKS = [Hook(f"{_INFO}.update_penalties", "after", _count_output)]
