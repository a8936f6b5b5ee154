"""The chains of a step in which the lookup rests: DSpark's block as it stands, or none.

Outside graphs a step pays for each operator that it launches, so these take as few as they can.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hspark_kernels.allocate import Slots
from hspark_kernels.choose import Chains
from hspark_kernels.common import NO_TOKEN, History


class Rests:
    def __init__(self, history: History, chain: int) -> None:
        self._history = history
        self._depth = torch.arange(1, chain + 1, device=history.table.device)
        self._anchors: tuple[Chains, Slots] | None = None

    def anchors(self, batch: int) -> tuple[Chains, Slots]:
        """A row for each request, and no chain."""
        if self._anchors is None or len(self._anchors[1].start) != batch:
            asks = self._depth.new_zeros(batch, 2, len(self._depth), dtype=torch.float32)
            none, zeros = asks[:, 0].clone(), asks[:, 0, 0].int()
            tokens, start = none.long() + NO_TOKEN.value, torch.arange(batch, device=none.device)
            chains = Chains(tokens, none, none.int(), none, zeros, zeros, zeros, asks)
            self._anchors = chains, Slots(zeros, start.int())
        return self._anchors

    def blocks(self, rows: Tensor, block: Tensor, confidence: Tensor) -> Chains:
        """Its tokens bid their survival, by DSpark's own confidence, which reads only earlier
        tokens. So a sampled block stays exact."""
        history, (batch, gamma) = self._history, block.shape
        width = history.width.minimum(history.limit - history.length)[rows, None]
        fits, tail = self._depth[:gamma] < width, (0, len(self._depth) - gamma)
        survival = F.pad(confidence.nan_to_num(0).clamp_(0, 1).cumprod(-1) * fits, tail)
        none, _ = self.anchors(batch)
        return none._replace(
            tokens=F.pad(block.where(fits, NO_TOKEN.value), tail, value=NO_TOKEN.value),
            survival=survival,
            bid=survival,
            graft=none.graft + gamma,
        )
