"""Penalises the token with which a retracted request resumes.

That token comes from a prefill, where SGLang's penalizers have counted none of the output so far.
They must stay so for `worker.penalties`, so only this pass's tables change. This goes when they are
rebuilt from the output.
"""

from typing import Any

import torch
from sglang.srt.utils.common import async_h2d

from hspark_patches.hooks import Hook


def _count_output(result: None, info: Any) -> None:
    batch = info.penalizer_orchestrator.batch
    if info.acc_additive_penalties is None or batch is None or not batch.forward_mode.is_extend():
        return
    for row, req in enumerate(batch.reqs):
        if not req.output_ids:
            continue
        own, added = req.sampling_params, info.acc_additive_penalties[row]
        if len(req.output_ids) >= own.min_new_tokens:
            added.zero_()  # the ban on stop tokens
        output = async_h2d(list(req.output_ids), dtype=torch.int64, device=added.device)
        counts = torch.zeros_like(added).index_add_(0, output, added.new_ones(len(output)))
        added -= own.frequency_penalty * counts + own.presence_penalty * (counts > 0)
        if info.acc_scaling_penalties is not None:
            info.acc_scaling_penalties[row].masked_fill_(counts > 0, own.repetition_penalty)


_INFO = "srt.sampling.sampling_batch_info.SamplingBatchInfo"
HOOKS = [Hook(f"{_INFO}.update_penalties", "after", _count_output)]
