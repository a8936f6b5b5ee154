"""The policy that the launch options ask for, and what it is told of each new request."""

from typing import Any

import torch

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.options import Options
from sglang_hspark.policy.policy import Policy, Shape
from sglang_hspark.worker.limit import token_limit


def drafts_greedily(options: Options) -> bool:
    """Whether DSpark takes its likeliest tokens for sampled requests too. They are then tested
    as copies are, and the policy may treat every request as greedy."""
    return False


def build_policy(server_args: Any, shape: Shape, curve: CostCurve, device: torch.device) -> Policy:
    return Policy(shape, curve, device)


def admit(policy: Policy, req: Any, anchor: torch.Tensor) -> None:
    """`req` has just been prefilled, and `anchor` is the token that this gave."""
    policy.admit(req.kv.req_pool_idx, req.get_fill_ids(), anchor, token_limit(req))
