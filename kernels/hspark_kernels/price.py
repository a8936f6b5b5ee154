"""Acceptance pricing: the survival of every token in every candidate, on one scale.

Before its learned corrections, a token of the block has the drafter's confidence, and a copied one
a logistic estimate, chiefly from its run: the tokens that match before it.

Where both drafters offer a token for the same text, each is evidence on the other. That reads
the drafted token, so only greedy requests use it: a sampled token must not decide its own test.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import NO_TOKEN, dispatch
from hspark_kernels.lookup import Candidates
from hspark_kernels.model import (
    AGREED,
    DISPUTED,
    KIND_SHIFT,
    SAMPLED,
    TRAITS,
    Model,
    cell,
    cell_torch,
)

DOUBT = tl.constexpr(1e-4)  # a confidence is taken to be this far from 0 and 1 at the least

# A logarithm becomes a trait as log * scale + shift. The shift keeps round inputs off the edges.
RUN_SCALE, RUN_SHIFT = tl.constexpr(2.164), tl.constexpr(1.1)
ODDS_SCALE, ODDS_SHIFT = tl.constexpr(1.4), tl.constexpr(5.25)
UNDRAFTED = tl.constexpr(15)  # the confidence trait where the drafter has none to give


class Prices(NamedTuple):
    survival: Tensor  # float32 [batch, grafts, chain]
    profile: Tensor  # int32 [batch, grafts, chain]; see model.py


def copy_terms(match: Tensor, seconded: Tensor, position: Tensor) -> tuple[Tensor, ...]:
    """The TERMS of the token at `position` in a copy."""
    runner_up = seconded - 1 - position
    logs = (count.clamp(min=1).log() for count in (match + position, match, position + 1))
    return torch.ones((), device=match.device), *logs, runner_up > 0, runner_up == 0


def _place_torch(distance: Tensor, match: Tensor) -> Tensor:
    """0 for a copy that runs on from the cursor, 1 for one that resumes there, then by how far
    ahead its match began, and from 6 by how far behind it lies."""
    ahead = sum((distance - match >= edge).int() for edge in (-8, 1, 8, 64, 512))
    return torch.where(distance >= 0, ahead, (distance <= -64).int() + (distance <= -512) + 6)


def price_torch(
    candidates: Candidates, confidence: Tensor, greedy: Tensor, model: Model, disagreement: bool
) -> Prices:
    """`confidence` is float32 [batch, gamma]. Without `disagreement`, the drafters meet only in a
    copy that holds the whole block."""
    tokens, gamma = candidates.tokens, confidence.shape[1]
    offset = torch.arange(tokens.shape[2], dtype=torch.int32, device=tokens.device)
    graft = torch.arange(gamma + 1, dtype=torch.int32, device=tokens.device)[:, None]
    head, copied = offset[:gamma], (offset >= graft).int()

    def of_copy(fact: Tensor) -> Tensor:
        """Under a token of the block, the copy on offer is the one grafted at that very offset."""
        spread = fact[..., None].repeat(1, 1, len(offset))
        spread[..., :gamma] = fact[:, head.minimum(graft)]
        return spread

    position = (offset - graft).clamp(min=0)
    match, seconded = of_copy(candidates.match), of_copy(candidates.seconded)
    terms = copy_terms(match, seconded, position)
    odds = torch.zeros_like(terms[1])
    for weight, term in zip(model.prior, terms, strict=True):
        odds.addcmul_(weight, term.float())
    run = (terms[1] * RUN_SCALE.value + RUN_SHIFT.value).int().clamp_(max=15)
    runner_up = seconded.sign() * (2 + (seconded - 1 - position).sign())
    place = _place_torch(candidates.distance, candidates.match)
    profile = (run | runner_up << 4).mul_(match.sign()) << 4
    profile |= of_copy((candidates.origin | place << 4) * candidates.match.sign()) << 12
    sampled = SAMPLED.value * (~greedy).int()[:, None, None]
    profile[..., gamma:] |= (sampled + 1) << KIND_SHIFT.value | UNDRAFTED.value

    # Over the length of the block, the drafter has a say.
    copied, copy_odds = copied[:, :gamma], odds[..., :gamma]
    sure = confidence.nan_to_num(0).clamp(DOUBT.value, 1 - DOUBT.value)[:, None]
    block_odds, block = sure.logit(), tokens[:, gamma:, :gamma]
    copy = tokens[:, head.minimum(graft), head]
    strayed = (tokens[..., :gamma] != block).int()
    same_text = (strayed.cumsum(-1) == strayed) & greedy[:, None, None]
    met = same_text & (copy != NO_TOKEN.value)
    if not disagreement:
        met &= (copied > 0) & (strayed.sum(-1, keepdim=True) == 0)
    agreed, disputed = met & (copy == block), met & (copy != block)
    own = torch.where(copied > 0, copy_odds, block_odds)
    other = torch.where(copied > 0, block_odds, copy_odds)
    odds[..., :gamma] = torch.where(agreed, own.maximum(other), own - disputed * F.softplus(other))
    kind = torch.where(agreed, AGREED.value, copied + disputed * DISPUTED.value + sampled).int()
    trait = (block_odds * ODDS_SCALE.value + ODDS_SHIFT.value).clamp(0, UNDRAFTED.value - 1).int()
    trait = torch.where(same_text | (head <= graft), trait, UNDRAFTED.value)
    profile[..., :gamma] |= kind << KIND_SHIFT.value | trait

    for which in range(TRAITS.value):
        odds += model.correction.index_select(0, cell_torch(profile, which).flatten()).view_as(odds)
    return Prices(odds.sigmoid_().masked_fill_(tokens == NO_TOKEN.value, 0).cumprod(-1), profile)


@triton.jit
def _log(count: tl.tensor) -> tl.tensor:
    return tl.log(tl.maximum(count, 1).to(tl.float32))


@triton.jit
def _place(distance: tl.tensor, match: tl.tensor) -> tl.tensor:
    gap = distance - match
    ahead = (gap >= -8).to(tl.int32) + (gap >= 1) + (gap >= 8) + (gap >= 64) + (gap >= 512)
    return tl.where(distance >= 0, ahead, (distance <= -64).to(tl.int32) + (distance <= -512) + 6)


@triton.jit
def _price(
    tokens: tl.tensor,
    matches: tl.tensor,
    distances: tl.tensor,
    origins: tl.tensor,
    seconds: tl.tensor,
    confidences: tl.tensor,
    greedies: tl.tensor,
    prior: tl.tensor,
    corrections: tl.tensor,
    survivals: tl.tensor,  # out
    profiles: tl.tensor,  # out
    GAMMA: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
    DISAGREEMENT: tl.constexpr,
) -> None:
    request, graft = tl.program_id(0), tl.program_id(1)
    first, greedy = request * (GAMMA + 1), tl.load(greedies + request)
    offset = tl.arange(0, CHAIN_LANES)
    inside, drafted, copied = offset < CHAIN, offset < GAMMA, offset >= graft
    offer, position = first + tl.minimum(offset, graft), tl.maximum(offset - graft, 0)
    copy = tl.load(tokens + offer * CHAIN + offset, mask=inside, other=NO_TOKEN)
    block = tl.load(tokens + (first + GAMMA) * CHAIN + offset, mask=drafted, other=NO_TOKEN)
    token = tl.where(copied, copy, block)

    match, seconded = tl.load(matches + offer), tl.load(seconds + offer)
    log_run, agrees, parts = (
        _log(match + position),
        seconded > position + 1,
        seconded == position + 1,
    )
    copy_odds = tl.load(prior) + tl.load(prior + 1) * log_run + tl.load(prior + 2) * _log(match)
    copy_odds += tl.load(prior + 3) * _log(position + 1)
    copy_odds += tl.where(agrees, tl.load(prior + 4), tl.where(parts, tl.load(prior + 5), 0.0))
    run = tl.minimum((log_run * RUN_SCALE + RUN_SHIFT).to(tl.int32), 15)
    runner_up = tl.where(agrees, 3, tl.where(parts, 2, tl.minimum(seconded, 1)))
    place = _place(tl.load(distances + offer), match)
    profile = run << 4 | runner_up << 8 | tl.load(origins + offer) << 12 | place << 16

    sure = tl.load(confidences + request * GAMMA + offset, mask=drafted, other=0.0)
    sure = tl.where(sure > DOUBT, tl.minimum(sure, 1 - DOUBT), DOUBT)  # NaN too
    block_odds = tl.log(sure / (1 - sure))
    strayed = tl.min(tl.where(drafted & (token != block), offset, GAMMA))
    same_text = greedy & drafted & (offset <= strayed)
    met = same_text & (copy != NO_TOKEN)
    if not DISAGREEMENT:
        met &= copied & (strayed == GAMMA)
    agreed, disputed = met & (copy == block), met & (copy != block)
    own, other = tl.where(copied, copy_odds, block_odds), tl.where(copied, block_odds, copy_odds)
    odds = tl.where(disputed, own - tl.log(1 + tl.exp(other)), own)
    odds = tl.where(agreed, tl.maximum(own, other), odds)
    kind = copied.to(tl.int32) + tl.where(disputed, DISPUTED, 0) + tl.where(greedy, 0, SAMPLED)
    trait = tl.minimum(tl.maximum(block_odds * ODDS_SCALE + ODDS_SHIFT, 0.0), UNDRAFTED - 1)
    trait = tl.where(same_text | drafted & (offset <= graft), trait.to(tl.int32), UNDRAFTED)
    profile = tl.where(match > 0, profile, 0) | tl.where(agreed, AGREED, kind) << KIND_SHIFT | trait

    for which in tl.static_range(TRAITS):
        odds += tl.load(corrections + cell(profile, which))
    survival = tl.cumprod(tl.where(token != NO_TOKEN, tl.sigmoid(odds), 0.0))
    tl.store(survivals + (first + graft) * CHAIN + offset, survival, mask=inside)
    tl.store(profiles + (first + graft) * CHAIN + offset, profile, mask=inside)


def price_triton(
    candidates: Candidates, confidence: Tensor, greedy: Tensor, model: Model, disagreement: bool
) -> Prices:
    batch, grafts, chain = shape = candidates.tokens.shape
    out = Prices(confidence.new_empty(shape), candidates.match.new_empty(shape))
    _price[batch, grafts](
        candidates.tokens, *candidates[2:], confidence, greedy, model.prior, model.correction, *out,
        grafts - 1, chain, triton.next_power_of_2(chain), disagreement,
    )  # fmt: skip
    return out


price = dispatch(price_triton, price_torch)
