"""Penalties and `min_new_tokens`, for each row as if the tokens before it had been emitted.

SGLang's penalizers never see a speculative request's output, so the counts come from the history.
"""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.utils.common import async_h2d

from hspark_kernels.common import History
from sglang_hspark.policy.policy import Proposal
from sglang_hspark.worker.verify import Verified


def apply_penalties(
    batch: ScheduleBatch, verified: Verified, proposal: Proposal, history: History
) -> None:
    logits, request, offset = verified.output.next_token_logits, verified.request, verified.offset
    settings = [
        (
            len(req.origin_input_ids),
            req.sampling_params.min_new_tokens,
            req.sampling_params.frequency_penalty,
            req.sampling_params.presence_penalty,
            req.sampling_params.repetition_penalty,
        )
        for req in batch.reqs
    ]
    table = async_h2d(settings, dtype=torch.float32, device=logits.device)
    prompt, fewest, frequency, presence, repetition = table.T[..., None]

    length = history.length[proposal.rows, None]
    text = history.tokens[:, : int(batch.spec_info.nxt_kv_lens_cpu.max())].index_select(
        0, proposal.rows
    )
    position = torch.arange(text.shape[1], device=logits.device)
    emitted = (position >= prompt) & (position < length)
    counts = logits.new_zeros(len(text), logits.shape[1])
    counts = counts.scatter_add_(1, text.long().clamp(min=0), emitted.float())[request]
    chain = proposal.chains.tokens[request]
    seen = torch.arange(chain.shape[1], device=logits.device) < offset[:, None]
    counts.scatter_add_(1, chain.clamp(min=0), seen.float())

    # Having counted nothing, the penalizers hold just min_new_tokens' ban on stop tokens.
    early = (length - prompt)[request] + offset[:, None] < fewest[request]
    logits += torch.where(early, batch.sampling_info.acc_additive_penalties[request], 0.0)
    logits -= frequency[request] * counts + presence[request] * (counts > 0)
    scale = torch.where(counts > 0, repetition[request], 1.0)
    torch.where(logits < 0, logits * scale, logits / scale, out=logits)
