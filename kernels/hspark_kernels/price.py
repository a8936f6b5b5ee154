"""Acceptance pricing: the survival of every token in every candidate, on one scale.

A DSpark token has the drafter's confidence. A copied token has a logistic estimate from its run,
the tokens that match before it: sigmoid(weights[0] + weights[1] * ln(run)).

Where both drafters offer a token for the same text, each is evidence on the other. That reads
the drafted token, so only greedy requests use it: a sampled token must not decide its own test.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import NO_TOKEN, dispatch
from hspark_kernels.lookup import Candidates

SUREST = tl.constexpr(0.9999)  # keeps two certain, differing drafters from giving 0 / 0


def price_torch(
    candidates: Candidates, confidence: Tensor, greedy: Tensor, weights: Tensor
) -> Tensor:
    """Survivals, float32 [batch, grafts, chain], from float32 `confidence` [batch, gamma]."""
    tokens, match = candidates.tokens, candidates.match
    gamma, chain = confidence.shape[1], tokens.shape[2]
    offset = torch.arange(chain, device=tokens.device)
    graft = torch.arange(gamma + 1, device=tokens.device)[:, None]

    # Under a token of the block, the copy on offer is the one grafted at that very offset.
    copy_graft = offset.minimum(graft)
    copy = tokens[:, copy_graft, offset]
    run = (match[:, copy_graft] + offset - copy_graft).clamp(min=1)
    copy_chance = torch.sigmoid(weights[0] + weights[1] * run.log()) * (copy != NO_TOKEN.value)
    block_chance = F.pad(confidence.nan_to_num(0).clamp(0, SUREST.value), (0, chain - gamma))

    own = torch.where(offset < graft, block_chance[:, None], copy_chance)
    other = torch.where(offset < graft, copy_chance, block_chance[:, None])
    block = tokens[:, gamma:]
    strayed = (tokens != block).int()
    same_text = (strayed.cumsum(-1) == strayed) & (offset < gamma)
    weighed = torch.where(copy == block, own.maximum(other), own * (1 - other) / (1 - own * other))
    chance = torch.where(same_text & greedy[:, None, None], weighed, own)
    return (chance * (tokens != NO_TOKEN.value)).cumprod(-1)


@triton.jit
def _price(
    tokens: tl.tensor,
    matches: tl.tensor,
    confidences: tl.tensor,
    greedy: tl.tensor,
    weights: tl.tensor,
    survivals: tl.tensor,  # out
    GAMMA: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    request, graft = tl.program_id(0), tl.program_id(1)
    first = request * (GAMMA + 1)
    offset = tl.arange(0, CHAIN_LANES)
    inside = offset < CHAIN
    copy_graft = tl.minimum(offset, graft)
    copy = tl.load(tokens + (first + copy_graft) * CHAIN + offset, mask=inside, other=NO_TOKEN)
    block = tl.load(tokens + (first + GAMMA) * CHAIN + offset, mask=inside, other=NO_TOKEN)
    token = tl.where(offset < graft, block, copy)

    run = tl.maximum(tl.load(matches + first + copy_graft) + offset - copy_graft, 1)
    copy_chance = tl.sigmoid(tl.load(weights) + tl.load(weights + 1) * tl.log(run.to(tl.float32)))
    copy_chance = tl.where(copy != NO_TOKEN, copy_chance, 0.0)
    block_chance = tl.load(confidences + request * GAMMA + offset, mask=offset < GAMMA, other=0.0)
    block_chance = tl.where(block_chance > 0, tl.minimum(block_chance, SUREST), 0.0)  # NaN too

    own = tl.where(offset < graft, block_chance, copy_chance)
    other = tl.where(offset < graft, copy_chance, block_chance)
    same_text = offset <= tl.min(tl.where(token != block, offset, GAMMA - 1))
    weighed = tl.where(copy == block, tl.maximum(own, other), own * (1 - other) / (1 - own * other))
    chance = tl.where(same_text & tl.load(greedy + request), weighed, own)
    survival = tl.cumprod(tl.where(token != NO_TOKEN, chance, 0.0))
    tl.store(survivals + (first + graft) * CHAIN + offset, survival, mask=inside)


def price_triton(
    candidates: Candidates, confidence: Tensor, greedy: Tensor, weights: Tensor
) -> Tensor:
    batch, grafts, chain = candidates.tokens.shape
    survival = confidence.new_empty(batch, grafts, chain)
    _price[batch, grafts](
        candidates.tokens, candidates.match, confidence, greedy, weights, survival,
        grafts - 1, chain, triton.next_power_of_2(chain),
    )  # fmt: skip
    return survival


price = dispatch(price_triton, price_torch)
