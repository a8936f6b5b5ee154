"""Chain choice: one candidate a request, by what its tokens are worth above the slot price.

A greedy request takes the candidate of highest worth. A sampled one would bias its output by
looking ahead, so it walks left to right and grafts at the first j where the copy is worth more
than the rest of the block, forecast from confidence j alone (which reads only earlier tokens).

The chosen tokens then bid for slots with the time that they are expected to save. A token saves
what it would cost to get later: little deep in a long copy, much where a step gains only a few.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import dispatch, level, level_torch
from hspark_kernels.lookup import Candidates
from hspark_kernels.price import Prices

# A token below the price may still get one of the tier's spare slots, so it counts for a little.
ABOVE_PRICE = tl.constexpr(10)

BREAKS, NOVEL_RUN = tl.constexpr(0.75), tl.constexpr(4)  # a token breaks 0.75 in run + 4 times
TYPICAL_RUN = tl.constexpr(8)  # candidates are compared at the value of a token with this run


class Chains(NamedTuple):
    tokens: Tensor  # int64 [batch, chain]
    survival: Tensor  # float32 [batch, chain]
    profile: Tensor  # int32 [batch, chain]
    bid: Tensor  # float32 [batch, chain]; s / (s + 1) for a saving of s rows' time. Never rises
    graft: Tensor  # int32 [batch]; how many of the tokens are DSpark's
    source: Tensor  # int32 [batch]
    match: Tensor  # int32 [batch]


def value_torch(run: Tensor, overhead: Tensor) -> Tensor:
    """What a token costs, in rows, where a step costs `overhead` rows before it verifies any.
    If drafts break at a steady rate, the best cut gives v - 1 - ln v = rate x overhead, and this
    is within 15% of that root. The rate falls as the run grows."""
    share = overhead * BREAKS.value / (run.clamp(min=0) + NOVEL_RUN.value)
    return 1 + (2 * share).sqrt() + 0.8 * share


def _worth_torch(survival: Tensor, price: Tensor) -> Tensor:
    levels = level_torch(survival)
    return ((levels - level_torch(price)).clamp(min=0) * ABOVE_PRICE.value + levels).sum(-1)


def choose_torch(
    candidates: Candidates,
    prices: Prices,
    greedy: Tensor,
    lengths: Tensor,
    rows: Tensor,
    costs: Tensor,
) -> Chains:
    """`greedy` is bool [batch], and `lengths` the history's. `costs` is float32 [3], in rows: the
    price, a request's overhead, and its overhead for each token of context. With no overhead
    every token has the value 1."""
    survival, overhead = prices.survival, (costs[1] + costs[2] * lengths[rows])[:, None]
    typical = value_torch(torch.full_like(overhead, TYPICAL_RUN.value), overhead)
    price = (costs[0] / typical)[..., None]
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
    tokens, source, match, survival, profile = (field[at] for field in (*candidates[:3], *prices))
    position = offset - chosen[:, None]
    run = (match[:, None] + position) * (greedy[:, None] | (position >= 0))
    bid = 1 - 1 / (1 + survival * value_torch(run, overhead))
    return Chains(tokens, survival, profile, bid, chosen.int(), source, match)


@triton.jit
def _value(run: tl.tensor, overhead: tl.tensor) -> tl.tensor:
    share = overhead * BREAKS / (tl.maximum(run, 0) + NOVEL_RUN)
    return 1 + tl.sqrt(2 * share) + 0.8 * share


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
    profiles: tl.tensor,
    greedies: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    costs: tl.tensor,
    out_tokens: tl.tensor,  # out, and the next six: the fields of Chains
    out_survivals: tl.tensor,
    out_profiles: tl.tensor,
    out_bids: tl.tensor,
    out_grafts: tl.tensor,
    out_sources: tl.tensor,
    out_matches: tl.tensor,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first, greedy = request * (GAMMA + 1), tl.load(greedies + request)
    overhead = tl.load(costs + 1) + tl.load(costs + 2) * tl.load(lengths + tl.load(rows + request))
    price = tl.load(costs) / _value(tl.full([], TYPICAL_RUN, tl.int32), overhead)
    grafts, offsets = tl.arange(0, GRAFT_LANES), tl.arange(0, CHAIN_LANES)
    graft, offset = grafts[:, None], offsets[None, :]
    inside = (graft <= GAMMA) & (offset < CHAIN)
    survival = tl.load(survivals + (first + graft) * CHAIN + offset, mask=inside, other=0.0)
    if greedy:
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
    tl.store(out_profiles + write, tl.load(profiles + read, mask=kept), mask=kept)
    match, position = tl.load(matches + first + chosen), offsets - chosen
    run = tl.where(greedy | (position >= 0), match + position, 0)
    chances = tl.load(survivals + read, mask=kept, other=0.0)
    tl.store(out_survivals + write, chances, mask=kept)
    tl.store(out_bids + write, 1 - 1 / (1 + chances * _value(run, overhead)), mask=kept)
    tl.store(out_grafts + request, chosen)
    tl.store(out_sources + request, tl.load(sources + first + chosen))
    tl.store(out_matches + request, match)


def choose_triton(
    candidates: Candidates,
    prices: Prices,
    greedy: Tensor,
    lengths: Tensor,
    rows: Tensor,
    costs: Tensor,
) -> Chains:
    batch, grafts, chain = prices.survival.shape
    out = Chains(
        *(like.new_empty(batch, chain) for like in (candidates.tokens, *prices, prices.survival)),
        *(candidates.match.new_empty(batch) for _ in range(3)),
    )
    _choose[(batch,)](
        *candidates[:3], *prices, greedy, lengths, rows, costs, *out,
        grafts - 1, triton.next_power_of_2(grafts), chain, triton.next_power_of_2(chain),
    )  # fmt: skip
    return out


choose = dispatch(choose_triton, choose_torch)
