"""Slot allocation: the budget goes to the batch's highest survivals.

Ties go to the earlier request, then to the earlier token. Survivals never rise along a chain, so
each request is granted a prefix, and whether a token is in it does not depend on later tokens.

A graph pads the batch, after its last request. Padding has no survival and is granted -1: no rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import LEVEL_BITS, dispatch, level, level_torch

TILE = 2048  # survivals that the one program holds at a time


class Slots(NamedTuple):
    granted: Tensor  # int32 [batch]; draft tokens to verify
    start: Tensor  # int32 [batch]; the anchor's row in the tier, followed by the granted tokens'


def allocate_torch(survival: Tensor, size: Tensor) -> Slots:
    """`survival` is float32 [batch, chain]; `size` float32 [2], the real requests and the tier."""
    levels = level_torch(survival)
    best = levels.flatten().sort(descending=True, stable=True)
    rank = torch.arange(levels.numel(), device=size.device)
    given = (best.values > 0) & (rank < size[1] - size[0])
    granted = -(rank[: len(levels)] >= size[0]).int()
    granted.scatter_add_(0, best.indices // levels.shape[1], given.int())
    return Slots(granted, (granted + 1).cumsum(0, dtype=torch.int32) - granted - 1)


@triton.jit
def _levels(
    survivals: tl.tensor,
    request: tl.tensor,
    batch: int,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> tl.tensor:
    offset = tl.arange(0, CHAIN_LANES)[None, :]
    inside = (request[:, None] < batch) & (offset < CHAIN)
    return level(tl.load(survivals + request[:, None] * CHAIN + offset, mask=inside, other=0.0))


@triton.jit(do_not_specialize=["padded"])
def _allocate(
    survivals: tl.tensor,
    size: tl.tensor,
    grants: tl.tensor,  # out
    starts: tl.tensor,  # out
    padded: int,
    REQUESTS: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    # Bit by bit, the highest level at which demand still exceeds the budget. Every token above
    # that cut gets a slot, and those at it share the spare ones.
    lanes, batch = tl.arange(0, REQUESTS), tl.load(size).to(tl.int32)
    budget = tl.load(size + 1).to(tl.int32) - batch
    cut, above, bit = 0, 0, tl.full([], 2**LEVEL_BITS, tl.int32)
    while bit > 1:
        bit >>= 1
        trial = cut | bit
        demand = 0
        for first in range(0, batch, REQUESTS):
            levels = _levels(survivals, first + lanes, batch, CHAIN, CHAIN_LANES)
            demand += tl.sum((levels >= trial).to(tl.int32))
        cut = tl.where(demand > budget, trial, cut)
        above = tl.where(demand > budget, above, demand)

    spare, row = tl.where(cut > 0, budget - above, 0), 0
    for first in range(0, padded, REQUESTS):
        request = first + lanes
        levels = _levels(survivals, request, batch, CHAIN, CHAIN_LANES)
        tied = tl.sum((levels == cut).to(tl.int32), axis=1)
        shared = tl.minimum(tl.maximum(spare - tl.cumsum(tied) + tied, 0), tied)
        granted = tl.sum((levels > cut).to(tl.int32), axis=1) + shared
        granted = tl.where(request < batch, granted, -1)
        start = row + tl.cumsum(granted + 1) - granted - 1
        tl.store(grants + request, granted, mask=request < padded)
        tl.store(starts + request, start, mask=request < padded)
        spare -= tl.sum(shared)
        row += tl.sum(granted + 1)


def allocate_triton(survival: Tensor, size: Tensor) -> Slots:
    batch, chain = survival.shape
    lanes = triton.next_power_of_2(chain)
    out = Slots(*(survival.new_empty(batch, dtype=torch.int32) for _ in range(2)))
    _allocate[(1,)](survival, size, *out, batch, max(TILE // lanes, 1), chain, lanes, num_warps=8)
    return out


allocate = dispatch(allocate_triton, allocate_torch)
