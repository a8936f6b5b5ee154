"""Logprobs of the gained tokens, in the [batch, width] layout that the scheduler reads.

Only the few values asked for are spread out to that layout, never the whole vocabulary.
"""

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.utils.common import async_d2h, async_h2d

from hspark_kernels.accept import Gains
from sglang_hspark.policy.policy import Proposal
from sglang_hspark.worker.verify import Verified


def attach_logprobs(
    batch: ScheduleBatch, verified: Verified, proposal: Proposal, gains: Gains
) -> None:
    output, logits = verified.output, verified.output.next_token_logits
    if not envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
        logits = logits / batch.sampling_info.temperatures[verified.request]
    logprobs = logits.log_softmax(-1).clamp_(min=torch.finfo(logits.dtype).min)
    width = gains.tokens.shape[1]
    rows = proposal.slots.start[:, None] + torch.arange(width, device=logits.device)
    rows = rows.clamp_(max=len(logits) - 1)
    output.next_token_logprobs = logprobs[rows, gains.tokens]

    # The scheduler wants a tensor a token, and would copy each to the host by itself. So we copy
    # them whole, ahead of the event that it waits on, and hand it views.
    if any(counts := batch.top_logprobs_nums or []):
        output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = (
            [row for own, count in zip(top, counts, strict=True) for row in own[:, :count]]
            for top in (async_d2h(part[rows]) for part in logprobs.topk(max(counts)))
        )
    if any(ids is not None for ids in batch.token_ids_logprobs or []):
        output.next_token_token_ids_logprobs_val = []
        output.next_token_token_ids_logprobs_idx = []
        for own, ids in zip(rows, batch.token_ids_logprobs, strict=True):
            columns = async_h2d(ids or [], dtype=torch.int64, device=logits.device)
            values = async_d2h(logprobs[own[:, None], columns])
            output.next_token_token_ids_logprobs_val += list(values)
            output.next_token_token_ids_logprobs_idx += [ids] * width
