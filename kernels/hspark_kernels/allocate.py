"""Row allocation: the budget goes to the batch's highest bids.

Ties go to the earlier request, then to the earlier token. Bids never rise along a chain, so
each request is granted a prefix, and whether a token is in it does not depend on later tokens.

Where every request has one width, there is no budget: each is granted its bids that fit.

A graph pads the batch, after its last request. Padding has no bid and is granted -1: no rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import LEVEL_BITS, dispatch, level, level_torch

DIGIT_BITS = tl.constexpr(4)  # of the cut, found at a time
CHAIN_BITS = tl.constexpr(8)
FEW, MANY = (8, 4), (128, 8)  # requests that the one program holds at a time, and its warps


class Grants(NamedTuple):
    granted: Tensor  # int32 [batch]; draft tokens to verify
    start: Tensor  # int32 [batch]; the anchor's row in the tier, followed by the granted tokens'


def rows_held_torch(granted: Tensor, width: Tensor) -> Tensor:
    return (granted + 1).maximum(width * (granted >= 0))


@triton.jit
def rows_held(granted: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.where(granted >= 0, tl.maximum(granted + 1, width), 0)


def allocate_torch(bid: Tensor, size: Tensor) -> Grants:
    """`bid` is float32 [batch, chain]; `size` float32 [3]: the real requests, the tier, and every
    request's width, or 0 if chains are packed."""
    levels, width = level_torch(bid), size[2].int()
    best = levels.flatten().sort(descending=True, stable=True)
    rank = torch.arange(levels.numel(), device=size.device)
    fits = torch.where(
        width > 0, best.indices % levels.shape[1] < width - 1, rank < size[1] - size[0]
    )
    given = (best.values > 0) & fits
    granted = -(rank[: len(levels)] >= size[0]).int()
    granted.scatter_add_(0, best.indices // levels.shape[1], given.int())
    rows = rows_held_torch(granted, width)
    return Grants(granted, rows.cumsum(0, dtype=torch.int32) - rows)


@triton.jit
def _reaching(
    bids: tl.tensor, request: tl.tensor, batch: tl.tensor, bar: tl.tensor, CHAIN: tl.constexpr
) -> tl.tensor:
    """How many of a request's bids are at level `bar` or above: a binary search of its chain."""
    count = request * 0 + bar * 0
    for bit in tl.static_range(CHAIN_BITS - 1, -1, -1):
        trial = count + (1 << bit)
        inside = (request < batch) & (trial <= CHAIN)
        bid = tl.load(bids + request * CHAIN + trial - 1, mask=inside, other=0.0)
        count = tl.where(inside & (level(bid) >= bar), trial, count)
    return count


@triton.jit(do_not_specialize=["padded"])
def _allocate(
    bids: tl.tensor,
    size: tl.tensor,
    grants: tl.tensor,  # out
    starts: tl.tensor,  # out
    padded: int,
    REQUESTS: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    # Digit by digit, the highest level at which demand still exceeds the budget. Every token
    # above that cut gets a row, and those at it share the spare ones.
    lanes, batch = tl.arange(0, REQUESTS), tl.load(size).to(tl.int32)
    budget, digits = tl.load(size + 1).to(tl.int32) - batch, tl.arange(0, 2**DIGIT_BITS)
    cut, above = 0, 0
    for shift in tl.static_range(LEVEL_BITS - DIGIT_BITS, -1, -DIGIT_BITS):
        bars = cut + (digits << shift)
        demand = tl.zeros_like(digits)
        for first in range(0, batch, REQUESTS):
            demand += tl.sum(
                _reaching(bids, first + lanes[:, None], batch, bars[None, :], CHAIN), 0
            )
        cut = tl.max(tl.where(demand > budget, bars, cut))
        above = tl.max(tl.where(bars > cut, demand, above))

    width = tl.load(size + 2).to(tl.int32)
    cut = tl.where(width > 0, 0, cut)
    spare, row = tl.where(cut > 0, budget - above, 0), 0
    for first in range(0, padded, REQUESTS):
        request = first + lanes
        sure = _reaching(bids, request, batch, cut + 1, CHAIN)
        tied = _reaching(bids, request, batch, cut, CHAIN) - sure
        shared = tl.minimum(tl.maximum(spare - tl.cumsum(tied) + tied, 0), tied)
        granted = tl.where(width > 0, tl.minimum(sure, width - 1), sure + shared)
        granted = tl.where(request < batch, granted, -1)
        rows = rows_held(granted, width)
        start = row + tl.cumsum(rows) - rows
        tl.store(grants + request, granted, mask=request < padded)
        tl.store(starts + request, start, mask=request < padded)
        spare -= tl.sum(shared)
        row += tl.sum(rows)


def allocate_triton(bid: Tensor, size: Tensor) -> Grants:
    batch, chain = bid.shape
    requests, warps = FEW if batch <= FEW[0] else MANY
    out = Grants(*(bid.new_empty(batch, dtype=torch.int32) for _ in range(2)))
    _allocate[(1,)](bid, size, *out, batch, requests, chain, num_warps=warps)
    return out


allocate = dispatch(allocate_triton, allocate_torch)
