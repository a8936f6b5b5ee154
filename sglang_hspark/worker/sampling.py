"""From the target's logits to a verdict a row: the token that plain decoding would give there."""

from typing import Any

import torch
from sglang.srt.layers import sampler
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.utils.async_probe import sanitize_nan_logits
from torch import Tensor

from hspark_kernels.allocate import Slots
from hspark_kernels.common import History
from hspark_kernels.draw import draw
from sglang_hspark.policy.policy import Proposal
from sglang_hspark.worker.penalties import apply_penalties
from sglang_hspark.worker.verify import Verified


def verdicts_for(
    batch: ScheduleBatch, verified: Verified, block: Any, proposal: Proposal, history: History
) -> Tensor:
    """int64 [tier], for DSpark's `block`. Leaves the logits as the sampler would have seen them."""
    info, logits = batch.sampling_info, verified.output.next_token_logits
    if info.acc_additive_penalties is not None:
        apply_penalties(batch, verified, proposal, history)
    if info.logit_bias is not None:
        logits += info.logit_bias[verified.request]
    sanitize_nan_logits(logits, "HYBRID_SPARK: next_token_logits")
    if info.is_all_greedy:
        return logits.argmax(-1)

    chains = proposal.chains
    if block.greedy_draft:
        graft = torch.zeros_like(chains.graft)
        drafter = logits.new_zeros(len(graft), 1, logits.shape[1])
    else:
        graft = chains.graft
        drafter = (block.corrected_logits.float() / block.temperatures[:, None, None]).softmax(-1)
    drawn = sample(logits, info, verified.request, drafter, chains.tokens, graft, proposal.slots)
    if info.is_any_greedy:
        return torch.where(block.greedy_mask[verified.request], logits.argmax(-1), drawn)
    return drawn


def sample(
    logits: Tensor,
    info: SamplingBatchInfo,
    request: Tensor,
    drafter: Tensor,
    tokens: Tensor,
    graft: Tensor,
    slots: Slots,
) -> Tensor:
    """`draw`, from each row's distribution under the sampling options of its `request`."""
    target = (logits / info.temperatures[request]).softmax(-1)
    if info.need_top_k_sampling or info.need_top_p_sampling or info.need_min_p_sampling:
        target *= _support(target, info, request)
        target /= target.sum(-1, keepdim=True)
    coins = torch.rand(len(logits), 2, dtype=torch.float32, device=logits.device)
    return draw(target, drafter, tokens, graft, slots, coins)


def _support(probs: Tensor, info: SamplingBatchInfo, request: Tensor) -> Tensor:
    """The tokens that top-k, top-p and min-p leave, as the configured sampling backend has it."""
    top_k, top_p = info.top_ks[request], info.top_ps[request]
    kept = probs >= probs.amax(-1, keepdim=True) * info.min_ps[request, None]
    if get_exec().kernel.sampling_backend == "flashinfer":
        best = sampler.top_k_renorm_prob(probs, top_k)
        nucleus = sampler.top_p_renorm_prob(best if info.need_min_p_sampling else probs, top_p)
        return kept & (best > 0) & (nucleus > 0)
    vocab = probs.shape[1]
    ranked, ids = probs.topk(min(info.max_top_k or vocab, vocab))
    rank = torch.arange(ranked.shape[1], device=probs.device)
    inside = (rank < top_k[:, None]) & (ranked.cumsum(-1) - ranked <= top_p[:, None])
    return kept & torch.zeros_like(kept).scatter_(1, ids, inside)
