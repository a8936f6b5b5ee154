"""Chain choice: one candidate a request, by what its tokens are worth above the price of a row.

A greedy request takes the candidate of highest worth. A sampled one would bias its output by
looking ahead, so it walks left to right and grafts at the first j where the copy is worth more
than the rest of the block, forecast from confidence j alone (which reads only earlier tokens).

The chosen tokens then bid for rows with the time that they are expected to save. A token saves
what it would cost to get later: little deep in a long copy, much where a step emits only a few.

A row attends to its own request's context, so it costs more than the batch's mean row, or less:
its request's surcharge. A token's saving must cover that, and it bids what is left.

On a mixture-of-experts target, a row costs less the deeper it lies, as its chain has already
woken most of the experts that it needs. A token deep in a run counts as deep wherever it stands:
its chain is likely to be long, and shares the cost of its first rows. A bid is the saving beside
that cost. A token that saves less than its experts take makes none, as an empty row wakes none.
"""

from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import dispatch, level, level_torch
from hspark_kernels.lookup import Candidates
from hspark_kernels.price import Prices

Number = TypeVar("Number", Tensor, float)

# A token below the price may still get one of the tier's spare rows, so it counts for a little.
ABOVE_PRICE = tl.constexpr(10)

BREAKS = tl.constexpr(0.75)  # a token breaks so often in run + LEAD times
LEAD = tl.constexpr(4)  # about what a step emits on novel text
# A token that is shakier than its run suggests counts as one whose run + LEAD is this over its
# own chance of breaking, down to TYPICAL_RUN. That is under BREAKS: a break spoils two steps.
OWN_RUN = tl.constexpr(0.5)
SHAKIEST = tl.constexpr(4)  # one weak spot is no steady rate: it divides a run by this at the most
TYPICAL_RUN = tl.constexpr(8)  # candidates are compared at the value of a token with this run


class Costs(NamedTuple):
    """In units of the time that the batch's mean row takes. `choose` takes these as float32, and
    then two tables by depth in a chain: what a row there costs, which must not rise, and what a
    row would cost in the chain that took its token later. With no overhead, that is the token's
    value."""

    price: float
    empty_row: float = 1.0  # what a row costs with no token in it


DEPTHS = tl.constexpr(len(Costs._fields))  # where the tables begin


class Chains(NamedTuple):
    tokens: Tensor  # int64 [batch, chain]
    survival: Tensor  # float32 [batch, chain]
    profile: Tensor  # int32 [batch, chain]
    bid: Tensor  # float32 [batch, chain]; s / (s + c) for a net saving s at a cost c. Never rises
    graft: Tensor  # int32 [batch]; how many of the tokens are the drafter's
    source: Tensor  # int32 [batch]
    match: Tensor  # int32 [batch]
    # float32 [batch, 2, chain]; s / (s + 1) for a saving of s of the request's own rows: in the
    # chain, and in the lookup's alone
    asks: Tensor


def value_torch(run: Number, overhead: Number, later_cost: Number) -> Number:
    """What a token costs, in rows, where a step costs `overhead` rows before it verifies any. If
    drafts break at a steady rate and `later_cost` is 1, the best cut gives v - 1 - ln v = rate x
    overhead, and this is within 15% of that root. The rate falls as the `run` grows."""
    share = overhead * BREAKS.value / run
    return later_cost + (2 * share * later_cost) ** 0.5 + 0.8 * share


def _worth_torch(survival: Tensor, price: Tensor) -> Tensor:
    levels = level_torch(survival)
    return ((levels - level_torch(price)).clamp(min=0) * ABOVE_PRICE.value + levels).sum(-1)


def choose_torch(
    candidates: Candidates,
    prices: Prices,
    greedy: Tensor,
    own_costs: Tensor,
    pool_indices: Tensor,
    costs: Tensor,
) -> Chains:
    """`greedy` is bool [batch]. For `costs` and their unit, see Costs. `own_costs` is float32
    [pool, 2]: a request's overhead, which is what its step costs before it verifies any row, and
    its surcharge on each row, which is above -1."""
    survival, (overhead, surcharge) = prices.survival, own_costs[pool_indices].split(1, dim=1)
    batch, grafts, chain = survival.shape
    row_costs, later = costs[DEPTHS.value :].view(2, chain)
    typical_cost = later[min(TYPICAL_RUN.value, chain - 1)] + surcharge
    typical = value_torch(TYPICAL_RUN.value + LEAD.value, overhead, typical_cost)
    price = (costs[0] * (row_costs + surcharge) / typical)[:, None]
    gamma = grafts - 1
    offset = torch.arange(chain, device=survival.device)
    graft = torch.arange(grafts, device=survival.device)[:, None]
    best = _worth_torch(survival, price).argmax(-1)

    block = F.pad(survival[:, gamma, :gamma], (1, 1), value=1.0)[..., None]
    reached, passed = block[:, :-1], block[:, 1:]
    confidence = passed / reached.clamp(min=1e-30)
    forecast = reached * torch.where(offset[:gamma] >= graft, confidence, 1.0).cumprod(-1)
    onward = _worth_torch(forecast * (offset[:gamma] >= graft), price[..., :gamma])
    stops = _worth_torch(survival * (offset >= graft), price) > onward
    chosen = torch.where(greedy, best, torch.where(stops, graft.T, gamma).amin(-1))

    # The chosen candidate, and beside it the first, which is the lookup's alone.
    request, pair = torch.arange(batch, device=survival.device), F.pad(chosen[:, None], (0, 1))
    position = offset - pair[..., None]
    run = (candidates.match.gather(1, pair)[..., None] + position).clamp_(min=0)
    run *= greedy[:, None, None] | (position >= 0)
    depth = run.maximum(offset).clamp_(max=chain - 1)
    row_cost = row_costs[depth]
    chances = survival[request[:, None], pair]
    before = F.pad(chances, (1, -1), value=1.0)
    own = before * OWN_RUN.value / (before - chances).clamp_(min=1e-30)
    run = (run + LEAD.value).minimum(
        own.clamp_(min=TYPICAL_RUN.value).maximum(run / SHAKIEST.value)
    )
    overhead, surcharge = overhead[..., None], surcharge[..., None]
    savings = chances * value_torch(run, overhead, later[depth] + surcharge)
    savings.masked_fill_(savings - surcharge < row_cost - costs[1], 0)
    bid = (1 - row_cost / (row_cost + savings - surcharge * (savings > 0)))[:, 0].cummin(-1).values
    fields = (field[request, chosen] for field in (*candidates[:3], *prices))
    tokens, source, match, survival, profile = fields
    asks = 1 - 1 / (1 + savings / (1 + surcharge))
    return Chains(tokens, survival, profile, bid, chosen.int(), source, match, asks)


@triton.jit
def _value(run: tl.tensor, overhead: tl.tensor, later_cost: tl.tensor) -> tl.tensor:
    share = overhead * BREAKS / run
    return later_cost + tl.sqrt(2 * share * later_cost) + 0.8 * share


@triton.jit
def _saving(
    survivals: tl.tensor,
    run: tl.tensor,
    overhead: tl.tensor,
    surcharge: tl.tensor,
    costs: tl.tensor,
    CHAIN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of each token in a chain, and its row's cost."""
    offsets = tl.arange(0, run.shape[0])
    chances = tl.load(survivals + offsets, mask=offsets < CHAIN, other=0.0)
    before = tl.load(survivals + offsets - 1, mask=(offsets > 0) & (offsets < CHAIN), other=1.0)
    depth = tl.minimum(tl.maximum(run, offsets), CHAIN - 1)
    row_cost, later_cost = tl.load(costs + DEPTHS + depth), tl.load(costs + DEPTHS + CHAIN + depth)
    own = tl.maximum(before * OWN_RUN / tl.maximum(before - chances, 1e-30), TYPICAL_RUN)
    own = tl.maximum(own, run / SHAKIEST)
    counted = tl.minimum(run + LEAD, own)
    saving = chances * _value(counted, overhead, later_cost + surcharge)
    return tl.where(saving - surcharge < row_cost - tl.load(costs + 1), 0.0, saving), row_cost


@triton.jit
def _lower(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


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
    own_costs: tl.tensor,
    pool_indices: tl.tensor,
    costs: tl.tensor,
    out_tokens: tl.tensor,  # out, and the next seven: the fields of Chains
    out_survivals: tl.tensor,
    out_profiles: tl.tensor,
    out_bids: tl.tensor,
    out_grafts: tl.tensor,
    out_sources: tl.tensor,
    out_matches: tl.tensor,
    out_asks: tl.tensor,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first, greedy = request * (GAMMA + 1), tl.load(greedies + request)
    own = own_costs + 2 * tl.load(pool_indices + request)
    overhead, surcharge = tl.load(own), tl.load(own + 1)
    typical_cost = tl.load(costs + DEPTHS + CHAIN + tl.minimum(TYPICAL_RUN, CHAIN - 1))
    typical = _value(LEAD + TYPICAL_RUN, overhead, typical_cost + surcharge)
    grafts, offsets = tl.arange(0, GRAFT_LANES), tl.arange(0, CHAIN_LANES)
    graft, offset = grafts[:, None], offsets[None, :]
    own_cost = tl.load(costs + DEPTHS + tl.minimum(offset, CHAIN - 1)) + surcharge
    price = tl.load(costs) * own_cost / typical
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
        near = tl.load(costs + DEPTHS + tl.minimum(grafts[None, :], CHAIN - 1)) + surcharge
        onward = _worth(tl.where(ahead, forecast, 0.0), tl.load(costs) * near / typical)
        stops = _worth(tl.where(offset >= graft, survival, 0.0), price) > onward
        chosen = tl.min(tl.where(stops, grafts, GAMMA))

    kept = offsets < CHAIN
    read, write = (first + chosen) * CHAIN + offsets, request * CHAIN + offsets
    tl.store(out_tokens + write, tl.load(tokens + read, mask=kept), mask=kept)
    tl.store(out_profiles + write, tl.load(profiles + read, mask=kept), mask=kept)
    match, position = tl.load(matches + first + chosen), offsets - chosen
    run = tl.where(greedy | (position >= 0), tl.maximum(match + position, 0), 0)
    tl.store(out_survivals + write, tl.load(survivals + read, mask=kept), mask=kept)
    chances = survivals + (first + chosen) * CHAIN
    saving, row_cost = _saving(chances, run, overhead, surcharge, costs, CHAIN)
    bid = 1 - row_cost / (row_cost + saving - tl.where(saving > 0, surcharge, 0.0))
    tl.store(out_bids + write, tl.associative_scan(bid, 0, _lower), mask=kept)
    run = tl.load(matches + first) + offsets
    alone, _ = _saving(survivals + first * CHAIN, run, overhead, surcharge, costs, CHAIN)
    asks = out_asks + 2 * request * CHAIN + offsets
    tl.store(asks, 1 - 1 / (1 + saving / (1 + surcharge)), mask=kept)
    tl.store(asks + CHAIN, 1 - 1 / (1 + alone / (1 + surcharge)), mask=kept)
    tl.store(out_grafts + request, chosen)
    tl.store(out_sources + request, tl.load(sources + first + chosen))
    tl.store(out_matches + request, match)


def choose_triton(
    candidates: Candidates,
    prices: Prices,
    greedy: Tensor,
    own_costs: Tensor,
    pool_indices: Tensor,
    costs: Tensor,
) -> Chains:
    batch, grafts, chain = prices.survival.shape
    by_token = candidates.tokens, *prices, prices.survival
    fields = [like.new_empty(batch, chain) for like in by_token]
    fields += [candidates.match.new_empty(batch) for _ in range(3)]
    out = Chains._make([*fields, prices.survival.new_empty(batch, 2, chain)])
    _choose[(batch,)](
        *candidates[:3], *prices, greedy, own_costs, pool_indices, costs, *out,
        grafts - 1, triton.next_power_of_2(grafts), chain, triton.next_power_of_2(chain),
    )  # fmt: skip
    return out


choose = dispatch(choose_triton, choose_torch)
