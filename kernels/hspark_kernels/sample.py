"""Rejection sampling: for each row, a target token that has the target's distribution.

A row that tests a token which the drafter sampled keeps it with probability min(1, p / q), and
otherwise draws from max(p - q, 0), which excludes it. Every other row draws from p: that accepts
a copied token with its own probability, and gives the bonus token after a chain. Either way a draft
token is accepted just when the target token equals it, as it is under greedy decoding.

The kernel reads logits and stores no probability. A draw picks one of LANES interleaved shares
of the vocabulary, then a token in it, so a pass over the logits needs no reduction.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import dispatch
from hspark_kernels.pack import Rows

LANES = tl.constexpr(4096)
COINS = tl.constexpr(3)  # to keep the token, to pick a share, to pick within it
COLDEST_DRAFT = tl.constexpr(1e-5)  # a drafter samples at no lower temperature
LOWEST = tl.constexpr(-3e38)


def sample_torch(weight: Tensor, coin: Tensor) -> Tensor:
    """A column for each row of `weight`, in proportion to it, given a uniform `coin` a row."""
    mass = weight.cumsum(-1)
    drawn = torch.searchsorted(mass, coin[:, None] * mass[:, -1:], right=True)
    return drawn[:, 0].clamp_(max=weight.shape[1] - 1)


def rejection_sample_torch(
    target: Tensor, drafter: Tensor, temperature: Tensor, rows: Rows, coins: Tensor
) -> Tensor:
    """Target tokens, int64 [tier].

    target       logits [tier, vocab], of p
    drafter      logits [batch, gamma, vocab], of q; where they are NaN the row draws from p
    temperature  float32 [batch]
    coins        float32 [tier, COINS], uniform in [0, 1)
    """
    (tier, vocab), tests = target.shape, rows.sample >= 0
    row, token = torch.arange(tier, device=target.device), rows.sample.clamp(min=0)
    heat = temperature[rows.request, None]
    p = (target / heat).softmax(-1)
    q = drafter[rows.request, rows.offset * tests] / heat.clamp(min=COLDEST_DRAFT.value)
    q = q.softmax(-1)
    kept = tests & (coins[:, 0] * q[row, token] < p[row, token])

    residual = (p - q).clamp_(min=0)
    weight = torch.where((tests & (residual.sum(-1) > 0))[:, None], residual, p)
    lanes = min(LANES.value, vocab)
    weight = F.pad(weight, (0, -vocab % lanes)).unflatten(1, (-1, lanes))
    lane = sample_torch(weight.sum(1), coins[:, 1])
    drawn = sample_torch(weight[row, :, lane], coins[:, 2]) * lanes + lane
    return torch.where(kept, token, drawn.clamp_(max=vocab - 1))


@triton.jit
def _logits(at: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(at + ids, mask=ids < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def _softmax(
    at: tl.tensor, cold: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's probability, the highest logit, and 1 / the normaliser."""
    top, mass = tl.full([LANES], LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    for first in tl.range(0, VOCAB, LANES, num_stages=4):
        logit = _logits(at, first + tl.arange(0, LANES), VOCAB)
        lesser = tl.exp(-tl.abs(logit - top) * cold)
        mass = tl.where(logit > top, mass * lesser + 1, mass + lesser)
        top = tl.maximum(top, logit)
    highest = tl.max(top)
    mass *= tl.exp((top - highest) * cold)
    scale = 1 / tl.sum(mass)
    return mass * scale, highest, scale


@triton.jit
def _chance(softmax: tl.tuple, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    at, cold, highest, scale = softmax
    return tl.exp((_logits(at, ids, VOCAB) - highest) * cold) * scale


@triton.jit
def _residual(p: tl.tuple, q: tl.tuple, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    weight = _chance(p, ids, VOCAB) - _chance(q, ids, VOCAB)
    return tl.where(weight > 0, weight, 0.0)


@triton.jit
def _pick(weight: tl.tensor, coin: tl.tensor) -> tl.tensor:
    """The last place with weight that starts at or before the point. Rounding can then shift
    the draw to a neighbour, but never to a place of no weight."""
    place = tl.arange(0, weight.shape[0])
    begun = (weight > 0) & (tl.cumsum(weight) - weight <= coin * tl.sum(weight))
    first = tl.min(tl.where(weight > 0, place, weight.shape[0])) % weight.shape[0]
    return tl.max(tl.where(begun, place, first))


@triton.jit
def _rejection_sample(
    target: tl.tensor,
    drafter: tl.tensor,
    temperatures: tl.tensor,
    requests: tl.tensor,
    offsets: tl.tensor,
    samples: tl.tensor,
    coins: tl.tensor,
    target_tokens: tl.tensor,  # out
    GAMMA: tl.constexpr,
    VOCAB: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request, sample = tl.load(requests + row), tl.load(samples + row)
    heat, coins, target = tl.load(temperatures + request), coins + row * COINS, target + row * VOCAB
    mass, highest, scale = _softmax(target, 1 / heat, VOCAB)
    p = (target, 1 / heat, highest, scale)
    ids = _pick(mass, tl.load(coins + 1)) + tl.arange(0, DEPTH) * LANES
    target_token = tl.min(ids) + _pick(_chance(p, ids, VOCAB), tl.load(coins + 2)) * LANES
    if sample >= 0:
        drafter += (request * GAMMA + tl.load(offsets + row)) * VOCAB
        cold = 1 / tl.maximum(heat, COLDEST_DRAFT)
        mass, highest, scale = _softmax(drafter, cold, VOCAB)
        q = (drafter, cold, highest, scale)
        if tl.load(coins) * _chance(q, sample, VOCAB) < _chance(p, sample, VOCAB):
            target_token = sample.to(tl.int32)
        else:
            mass = tl.zeros([LANES], tl.float32)
            for first in tl.range(0, VOCAB, LANES, num_stages=4):
                mass += _residual(p, q, first + tl.arange(0, LANES), VOCAB)
            if tl.sum(mass) > 0:
                ids = _pick(mass, tl.load(coins + 1)) + tl.arange(0, DEPTH) * LANES
                place = _pick(_residual(p, q, ids, VOCAB), tl.load(coins + 2))
                target_token = tl.min(ids) + place * LANES
    tl.store(target_tokens + row, target_token)


def rejection_sample_triton(
    target: Tensor, drafter: Tensor, temperature: Tensor, rows: Rows, coins: Tensor
) -> Tensor:
    (tier, vocab), target_tokens = target.shape, torch.empty_like(rows.sample)
    _rejection_sample[(tier,)](
        target.contiguous(), drafter.contiguous(), temperature,  # a padded vocabulary is cut off
        rows.request, rows.offset, rows.sample, coins, target_tokens,
        drafter.shape[1], vocab, triton.next_power_of_2(triton.cdiv(vocab, LANES.value)),
        num_warps=16, maxnreg=128,
    )  # fmt: skip
    return target_tokens


rejection_sample = dispatch(rejection_sample_triton, rejection_sample_torch)
