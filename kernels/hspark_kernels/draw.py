"""Verdicts under sampling: for each row, a token that has the target's distribution.

A row that tests one of DSpark's sampled tokens keeps it with probability min(1, p / q), and
otherwise draws from max(p - q, 0), which excludes it. Every other row draws from p: that accepts
a copied token with its own probability, and gives the token after a cut. Either way a draft
token is accepted just when the verdict equals it, as it is under greedy decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.allocate import Slots
from hspark_kernels.common import dispatch

BLOCK = tl.constexpr(4096)


def sample_torch(weight: Tensor, coin: Tensor) -> Tensor:
    """A column for each row of `weight`, in proportion to it, given a uniform `coin` a row."""
    mass = weight.cumsum(-1)
    drawn = torch.searchsorted(mass, coin[:, None] * mass[:, -1:], right=True)
    return drawn[:, 0].clamp_(max=weight.shape[1] - 1)


def draw_torch(
    target: Tensor, drafter: Tensor, tokens: Tensor, graft: Tensor, slots: Slots, coins: Tensor
) -> Tensor:
    """Verdicts, int64 [tier]; 0 on padding rows.

    target   float32 [tier, vocab], p
    drafter  float32 [batch, gamma, vocab], q; where it is NaN the row draws from p
    tokens   int64 [batch, chain], of which the first `graft` [batch] were sampled from q
    coins    float32 [tier, 2], uniform in [0, 1): one to keep the token, one to draw
    """
    row = torch.arange(len(target), device=target.device, dtype=torch.int32)
    request = torch.searchsorted(slots.start, row, right=True) - 1
    offset, granted = row - slots.start[request], slots.granted[request]
    sampled = offset < granted.minimum(graft[request])
    at = request, offset * sampled
    token, q = tokens[at].clamp(min=0), drafter[at]
    kept = sampled & (coins[:, 0] * q[row, token] < target[row, token])

    residual = (target - q).clamp_(min=0)
    weight = torch.where((sampled & (residual.sum(-1) > 0))[:, None], residual, target)
    return torch.where(kept, token, sample_torch(weight, coins[:, 1])) * (offset <= granted)


@triton.jit
def _weights(
    p: tl.tensor, q: tl.tensor, ids: tl.tensor, residual: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    weight = tl.load(p + ids, mask=ids < VOCAB, other=0.0)
    weight -= tl.load(q + ids, mask=(ids < VOCAB) & residual, other=0.0)
    return tl.where(weight > 0, weight, 0.0)


@triton.jit
def _mass(p: tl.tensor, q: tl.tensor, residual: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    mass = 0.0
    for first in range(0, VOCAB, BLOCK):
        mass += tl.sum(_weights(p, q, first + tl.arange(0, BLOCK), residual, VOCAB))
    return mass


@triton.jit
def _sample(
    p: tl.tensor, q: tl.tensor, residual: tl.tensor, coin: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    mass = _mass(p, q, residual, VOCAB)
    if residual & (mass == 0):
        residual = tl.full([], False, tl.int1)
        mass = _mass(p, q, residual, VOCAB)
    # The last token with weight that starts at or before the point. Rounding can then shift
    # the draw to a neighbour, but never to a token of no weight.
    point, drawn, passed = coin * mass, 0, 0.0
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        weight = _weights(p, q, ids, residual, VOCAB)
        begun = (weight > 0) & (passed + (tl.cumsum(weight) - weight) <= point)
        drawn = tl.maximum(drawn, tl.max(tl.where(begun, ids, 0)))
        passed += tl.sum(weight)
    return drawn


@triton.jit
def _draw(
    target: tl.tensor,
    drafter: tl.tensor,
    tokens: tl.tensor,
    grafts: tl.tensor,
    grants: tl.tensor,
    starts: tl.tensor,
    coins: tl.tensor,
    verdicts: tl.tensor,  # out
    GAMMA: tl.constexpr,
    CHAIN: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    request, offset = tl.program_id(0).to(tl.int64), tl.program_id(1)
    granted = tl.load(grants + request)
    if offset <= granted:
        row = tl.load(starts + request).to(tl.int64) + offset
        p, q = target + row * VOCAB, drafter + (request * GAMMA + offset) * VOCAB
        sampled = offset < tl.minimum(granted, tl.load(grafts + request))
        verdict = tl.load(tokens + request * CHAIN + offset, mask=sampled, other=0)
        bar = tl.load(coins + 2 * row) * tl.load(q + verdict, mask=sampled, other=0.0)
        kept = sampled & (bar < tl.load(p + verdict))
        if kept == 0:
            verdict = _sample(p, q, sampled, tl.load(coins + 2 * row + 1), VOCAB).to(tl.int64)
        tl.store(verdicts + row, verdict)


def draw_triton(
    target: Tensor, drafter: Tensor, tokens: Tensor, graft: Tensor, slots: Slots, coins: Tensor
) -> Tensor:
    (batch, gamma, vocab), chain = drafter.shape, tokens.shape[1]
    verdicts = tokens.new_zeros(len(target))
    _draw[batch, min(chain + 1, len(target))](
        target, drafter, tokens, graft, *slots, coins, verdicts, gamma, chain, vocab, num_warps=8
    )
    return verdicts


draw = dispatch(draw_triton, draw_torch)
