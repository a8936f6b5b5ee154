"""Chain choice: one candidate a request, by what its tokens are worth above the slot price.

A greedy request takes the candidate of highest worth. A sampled one would bias its output by
looking ahead, so it walks left to right and grafts at the first j where the copy is worth more
than the rest of the block, forecast from confidence j alone (which reads only earlier tokens).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import dispatch, level, level_torch
from hspark_kernels.lookup import Candidates

# A token below the price may still get one of the tier's spare slots, so it counts for a little.
ABOVE_PRICE = tl.constexpr(32)


class Chains(NamedTuple):
    tokens: Tensor  # int64 [batch, chain]
    survival: Tensor  # float32 [batch, chain]
    graft: Tensor  # int32 [batch]; how many of the tokens are DSpark's
    source: Tensor  # int32 [batch]
    match: Tensor  # int32 [batch]


def _worth_torch(survival: Tensor, price: Tensor) -> Tensor:
    levels = level_torch(survival)
    return ((levels - level_torch(price)).clamp(min=0) * ABOVE_PRICE.value + levels).sum(-1)


def choose_torch(candidates: Candidates, survival: Tensor, greedy: Tensor, price: Tensor) -> Chains:
    """`survival` is float32 [batch, grafts, chain], `greedy` bool [batch], `price` float32 [1]."""
    batch, grafts, chain = survival.shape
    gamma = grafts - 1
    offset = torch.arange(chain, device=survival.device)
    graft = torch.arange(grafts, device=survival.device)[:, None]
    best = _worth_torch(survival, price).argmax(-1)

    block = F.pad(survival[:, gamma, :gamma], (1, 1), value=1.0)[..., None]
    reached, passed = block[:, :-1], block[:, 1:]
    confidence = passed / reached.clamp(min=1e-30)
    forecast = reached * torch.where(offset[:gamma] >= graft, confidence, 1.0).cumprod(-1)
    onward = _worth_torch(forecast * (offset[:gamma] >= graft), price)
    stops = _worth_torch(survival * (offset >= graft), price) > onward
    chosen = torch.where(greedy, best, torch.where(stops, graft.T, gamma).amin(-1))

    at = torch.arange(batch, device=survival.device), chosen
    tokens, source, match = (field[at] for field in candidates)
    return Chains(tokens, survival[at], chosen.int(), source, match)


@triton.jit
def _worth(survival: tl.tensor, price: tl.tensor) -> tl.tensor:
    levels = level(survival)
    return tl.sum(tl.maximum(levels - level(price), 0) * ABOVE_PRICE + levels, axis=1)


@triton.jit
def _choose(
    tokens: tl.tensor,
    sources: tl.tensor,
    matches: tl.tensor,
    survivals: tl.tensor,
    greedy: tl.tensor,
    prices: tl.tensor,
    out_tokens: tl.tensor,  # out, and the next four: the fields of Chains
    out_survivals: tl.tensor,
    out_grafts: tl.tensor,
    out_sources: tl.tensor,
    out_matches: tl.tensor,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first, price = request * (GAMMA + 1), tl.load(prices)
    grafts, offsets = tl.arange(0, GRAFT_LANES), tl.arange(0, CHAIN_LANES)
    graft, offset = grafts[:, None], offsets[None, :]
    inside = (graft <= GAMMA) & (offset < CHAIN)
    survival = tl.load(survivals + (first + graft) * CHAIN + offset, mask=inside, other=0.0)
    if tl.load(greedy + request):
        chosen = tl.argmax(_worth(survival, price), axis=0, tie_break_left=True)
    else:
        block = survivals + (first + GAMMA) * CHAIN + graft
        reached = tl.load(block - 1, mask=(graft > 0) & (graft <= GAMMA), other=1.0)
        confidence = tl.load(block, mask=graft < GAMMA, other=0.0) / tl.maximum(reached, 1e-30)
        ahead = (grafts[None, :] >= graft) & (grafts[None, :] < GAMMA)
        forecast = reached * tl.cumprod(tl.where(ahead, confidence, 1.0), axis=1)
        onward = _worth(tl.where(ahead, forecast, 0.0), price)
        stops = _worth(tl.where(offset >= graft, survival, 0.0), price) > onward
        chosen = tl.min(tl.where(stops, grafts, GAMMA))

    kept = offsets < CHAIN
    read, write = (first + chosen) * CHAIN + offsets, request * CHAIN + offsets
    tl.store(out_tokens + write, tl.load(tokens + read, mask=kept), mask=kept)
    tl.store(out_survivals + write, tl.load(survivals + read, mask=kept), mask=kept)
    tl.store(out_grafts + request, chosen)
    tl.store(out_sources + request, tl.load(sources + first + chosen))
    tl.store(out_matches + request, tl.load(matches + first + chosen))


def choose_triton(
    candidates: Candidates, survival: Tensor, greedy: Tensor, price: Tensor
) -> Chains:
    batch, grafts, chain = survival.shape
    out = Chains(
        candidates.tokens.new_empty(batch, chain),
        survival.new_empty(batch, chain),
        *(candidates.match.new_empty(batch) for _ in range(3)),
    )
    _choose[(batch,)](
        *candidates, survival, greedy, price, *out,
        grafts - 1, triton.next_power_of_2(grafts), chain, triton.next_power_of_2(chain),
    )  # fmt: skip
    return out


choose = dispatch(choose_triton, choose_torch)
