"""Compares our device code with what it must equal: each kernel with its twin, and our attention
plan with FlashInfer's. No SGLang."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hspark_kernels.common import routed
from hspark_kernels.compare import compared
from hspark_kernels.pack import BatchPositions, QueryOffsets, Rows, pack
from hspark_kernels.sample import COINS, rejection_sample
from hspark_kernels.schedule import Tiling, WorkList, schedule
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.errors import LaunchError
from sglang_hspark.policy.policy import Policy, Shape
from sglang_hspark.request_options import RequestOptions

CONTEXT, ROWS, LIKELY_TOKENS = 2048, 1024, 3
STEPS = ((3, 32), (9, 56))  # requests and tier; each batch is padded by one
_CURVE = CostCurve(base_ms=6, verify_tokens=[0, 256], verify_ms=[0, 2])


def check_kernels(
    shape: Shape, dtype: torch.dtype, device: torch.device, backends: Sequence[Any] = ()
) -> None:
    """For the model's `shape` and the `dtype` of its logits."""
    try:
        # A card's exp and division are a few roundings from the CPU's.
        with routed(partial(compared, device=device, atol=1e-4, rtol=1e-3)), torch.device("cpu"):
            _run_steps(shape._replace(pool=STEPS[-1][0] + 1, context=CONTEXT, row_cap=ROWS), dtype)
        for backend in backends:
            if hasattr(backend, "check_plans"):
                backend.check_plans()
    except AssertionError as error:
        raise LaunchError(
            f"the start-up self-check failed ({' '.join(str(error).split())})",
            "install the versions of torch, Triton and FlashInfer that SGLang pins",
        ) from error


def _run_steps(shape: Shape, dtype: torch.dtype) -> None:
    """On text of a few tokens, where matches abound and no draw is near a rounding edge."""
    seed = torch.Generator().manual_seed(0)
    likely = torch.linspace(0, shape.vocab - 1, LIKELY_TOKENS, dtype=torch.float64).long()

    def text(*size: int) -> torch.Tensor:
        return likely[torch.randint(LIKELY_TOKENS, size, generator=seed)]

    def uniform(*size: int) -> torch.Tensor:
        return torch.rand(size, generator=seed, dtype=torch.float32)

    def logits(*size: int) -> torch.Tensor:
        values = torch.full((*size, shape.vocab), -torch.inf, dtype=dtype)
        return values.index_copy_(-1, likely, uniform(*size, LIKELY_TOKENS).to(dtype))

    policy = Policy(shape, _CURVE, torch.device("cpu"))
    table = torch.randint(9999, (shape.pool, CONTEXT), generator=seed, dtype=torch.int32)
    for at in range(1, shape.pool):
        prompt = text(80 * at).tolist()
        policy.admit(at, prompt + prompt[: 9 * at], torch.tensor(prompt[9 * at]), CONTEXT)
    # Its first token is wrong, and no match is found, so this one resumes.
    policy.admit(1, [1, 2], torch.tensor(3), CONTEXT, RequestOptions(prediction=text(40).tolist()))
    for requests, tier in STEPS:
        plan, batch = policy.plan(range(1, requests + 1), tier), requests + 1
        pool_indices, block = torch.arange(batch).roll(-1), text(batch, shape.gamma)
        proposal = policy.propose(
            pool_indices, block, uniform(*block.shape), pool_indices % 2 == 0, plan.span
        )
        positions = BatchPositions(
            table, pool_indices, policy.history.length[pool_indices].long() - 1, text(batch)
        )
        rows = Rows(*(pool_indices.new_zeros(plan.tier) for _ in Rows._fields))
        query_offsets = QueryOffsets(table.new_zeros(batch), table.new_zeros(batch + 1))
        pack(
            rows,
            query_offsets,
            positions,
            proposal.chains.tokens,
            proposal.chains.graft,
            proposal.grants,
            policy.width,
        )
        work = WorkList.empty(batch, plan.tier, items=64)
        schedule(work, positions.before, query_offsets.length, Tiling(4, 128, 33, -1))
        inputs = logits(plan.tier), logits(*block.shape), uniform(batch) + 0.5
        policy.commit(proposal, rejection_sample(*inputs, rows, uniform(plan.tier, COINS.value)))
