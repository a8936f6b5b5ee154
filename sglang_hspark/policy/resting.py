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
        self._history, zeros = history, torch.zeros_like(history.length)
        self._depth = torch.arange(1, chain + 1, device=zeros.device)
        none = torch.zeros(chain, device=zeros.device)
        by_token = none.long() + NO_TOKEN.value, none, none.int(), none
        fields = [field.repeat(len(zeros), 1) for field in by_token]
        self._chains = Chains._make([*fields, zeros, zeros, zeros, none.expand(len(zeros), 2, -1)])
        self._slots = Slots(zeros, torch.ones_like(zeros).cumsum(0, dtype=torch.int32) - 1)
        self._last = self._chains, self._slots

    def anchors(self, batch: int) -> tuple[Chains, Slots]:
        """A row for each request, and no chain."""
        if len(self._last[1].start) != batch:
            chains, slots = ([field[:batch] for field in of] for of in (self._chains, self._slots))
            self._last = Chains._make(chains), Slots._make(slots)
        return self._last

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
