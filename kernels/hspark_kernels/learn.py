"""Online calibration: one damped Newton step on the model's corrections, after each decode step.

A chain's tokens were tested up to the last token that the request emitted, which may lie one past
its grant. That one does not count for a sampled token, which a grant would test more kindly.

Slopes and curvatures are summed as integers, so the order of the sums does not matter and every
tensor-parallel rank learns the same. Padding emits nothing, so adds nothing.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from hspark_kernels.choose import Chains
from hspark_kernels.common import dispatch
from hspark_kernels.model import CELLS, KIND_SHIFT, SAMPLED, TRAITS, Model, cell, cell_torch

UNIT = tl.constexpr(65536.0)  # a tally is slope << 32 | curvature, both in units of 1 / UNIT
FAINTEST = tl.constexpr(1e-20)  # survival from which a token's chance can still be read
PRIOR_EVIDENCE = tl.constexpr(2.0)  # what holds a correction at 0 to begin with
MOST_EVIDENCE = tl.constexpr(300.0)  # a correction never sets, so it follows the traffic


def tested_torch(
    chains: Chains, granted: Tensor, acceptance: AcceptResult
) -> tuple[Tensor, Tensor, Tensor]:
    """Of each token [batch, chain]: whether it was tested, its chance, and whether it was right."""
    offset = torch.arange(chains.tokens.shape[1], device=chains.tokens.device)
    reached = F.pad(chains.survival, (1, -1), value=1.0).clamp(min=FAINTEST.value)
    tested = (offset < acceptance.length[:, None]) & (chains.survival > FAINTEST.value)
    tested &= (offset < granted[:, None]) | (chains.profile >> KIND_SHIFT.value != SAMPLED.value)
    return tested, chains.survival / reached, chains.tokens == acceptance.tokens[:, :-1]


def learn_torch(model: Model, chains: Chains, granted: Tensor, acceptance: AcceptResult) -> None:
    tested, chance, right = tested_torch(chains, granted, acceptance)
    slope = ((right.float() - chance) * UNIT.value + 0.5).floor().long()
    curvature = (chance * (1 - chance) * UNIT.value).long() + 1
    packed, tally = ((slope << 32) + curvature).mul_(tested).flatten(), model.tally[:-1].clone()
    for trait in range(TRAITS.value):
        tally.index_add_(0, cell_torch(chains.profile, trait).flatten(), packed)
    slope, curvature = (tally >> 32) / UNIT.value, tally.int() / UNIT.value
    damping = model.evidence + curvature * TRAITS.value + PRIOR_EVIDENCE.value
    model.correction.add_((slope / damping).clamp(-1, 1))
    model.evidence.add_(curvature).clamp_(max=MOST_EVIDENCE.value)


@triton.jit
def _learn(
    corrections: tl.tensor,
    evidences: tl.tensor,
    tallies: tl.tensor,
    tokens: tl.tensor,
    survivals: tl.tensor,
    profiles: tl.tensor,
    grants: tl.tensor,
    emitted: tl.tensor,
    lengths: tl.tensor,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    request, offset = tl.program_id(0), tl.arange(0, CHAIN_LANES)
    at, seen = request * CHAIN + offset, (offset < tl.load(lengths + request)) & (offset < CHAIN)
    survival = tl.load(survivals + at, mask=seen, other=0.0)
    tested = survival > FAINTEST
    chance = survival / tl.load(survivals + at - 1, mask=tested & (offset > 0), other=1.0)
    right = tl.load(tokens + at, mask=seen) == tl.load(emitted + at + request, mask=seen)
    slope = tl.floor((right.to(tl.float32) - chance) * UNIT + 0.5).to(tl.int64)
    packed = (slope << 32) + (chance * (1 - chance) * UNIT).to(tl.int64) + 1
    profile = tl.load(profiles + at, mask=seen, other=0)
    tested &= (offset < tl.load(grants + request)) | (profile >> KIND_SHIFT != SAMPLED)
    for trait in tl.static_range(TRAITS):
        tl.atomic_add(tallies + cell(profile, trait), packed, mask=tested, sem="relaxed")

    # The last program to get here has everyone's tallies, and takes the step.
    tl.debug_barrier()
    if tl.atomic_add(tallies + CELLS, 1) == tl.num_programs(0) - 1:
        cells = tl.arange(0, CELLS)
        tally = tl.atomic_xchg(tallies + cells, tl.zeros([CELLS], tl.int64), sem="relaxed")
        slopes = (tally >> 32).to(tl.float32) / UNIT
        curvature = tally.to(tl.int32).to(tl.float32) / UNIT
        evidence = tl.load(evidences + cells)
        step = slopes / (evidence + curvature * TRAITS + PRIOR_EVIDENCE)
        step = tl.minimum(tl.maximum(step, -1.0), 1.0)
        tl.store(corrections + cells, tl.load(corrections + cells) + step)
        tl.store(evidences + cells, tl.minimum(evidence + curvature, MOST_EVIDENCE))
        tl.store(tallies + CELLS, 0)


def learn_triton(model: Model, chains: Chains, granted: Tensor, acceptance: AcceptResult) -> None:
    batch, chain = chains.tokens.shape
    _learn[(batch,)](
        *model[1:], chains.tokens, chains.survival, chains.profile, granted,
        acceptance.tokens, acceptance.length, chain, triton.next_power_of_2(chain),
    )  # fmt: skip


learn = dispatch(learn_triton, learn_torch)
