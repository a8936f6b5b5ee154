"""The policy behind `hspark record`. It verifies no draft, so every step emits one token and the
drafter runs at every position. The blocks reach the client as customised info, one a token."""

from typing import Any

import torch
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from hspark_kernels.lookup import Candidates
from hspark_kernels.price import Prices
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.options import BLOCKS_KEY
from sglang_hspark.policy.config import DSPARK
from sglang_hspark.policy.policy import Plan, Policy, Proposal, Shape


class Recorder(Policy):
    def __init__(self, shape: Shape, curve: CostCurve, device: torch.device) -> None:
        super().__init__(shape, curve, device, DSPARK)
        self._block = torch.zeros(shape.pool, shape.gamma, dtype=torch.int64, device=device)
        self._confidence = torch.zeros_like(self._block, dtype=torch.float32)
        self._records: dict[int, list[Any]] = {}

    def record_for(self, req: Any) -> None:
        """Nothing is drafted for the token that a prefill gives."""
        req.customized_info = req.customized_info or {}
        record = req.customized_info.setdefault(BLOCKS_KEY, [])
        record[len(req.output_ids) :] = [[[0] * self.shape.gamma] * 2]
        self._records[req.kv.req_pool_idx] = record

    def propose(
        self, pool_indices: Tensor, block: Tensor, confidence: Tensor, greedy: Tensor, span: int
    ) -> Proposal:
        self._block[pool_indices], self._confidence[pool_indices] = (
            block,
            confidence.nan_to_num(0).clamp(0, 1),
        )
        return super().propose(pool_indices, block, confidence, greedy, span)

    def report(self, plan: Plan, proposal: Proposal, acceptance: AcceptResult) -> None:
        """Waits for the device, as serving never may."""
        super().report(plan, proposal, acceptance)
        blocks, confidences = self._block.tolist(), self._confidence.tolist()
        for pool_index in self._records.keys() & plan.pool_indices.tolist():
            self._records[pool_index].append(
                [blocks[pool_index], [round(c, 4) for c in confidences[pool_index]]]
            )

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        survival, profile = super()._price(candidates, confidence, greedy)
        return Prices(survival.zero_(), profile)
