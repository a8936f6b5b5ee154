"""Drafting at a token a pass. One graph serves every pass of a batch size: it reads where the last
pass left off, and the plan says how often it is replayed."""

from abc import abstractmethod

import torch
from torch import Tensor

from hspark_kernels.common import NO_TOKEN
from sglang_hspark.drafters.eagle.base import EagleDrafter
from sglang_hspark.drafters.interface import Verified
from sglang_hspark.drafters.passes import Forward, Pass, Places, Size, Work


class SerialDrafter(EagleDrafter):
    """Between steps a request has a row of `states`, from which its first pass starts."""

    def attach(self, verified: Verified) -> None:
        super().attach(verified)
        self.passes = self.gamma - self.free_tokens
        self.states = self.by_request(self.state_width())
        # Of the pass to come, by place in the batch.
        self.state = torch.zeros_like(self.states)
        self.token, self.position, self.slot = (torch.zeros_like(self.before) for _ in range(3))
        self._depth = self.before.new_zeros(1)
        with self.drafting():
            self.next_token = Pass(self.runners, 1, self._places, self._draft_token)
        self._begin = Work(self._begin_block)
        self.by_batch = [self._begin, *[self.next_token] * bool(self.passes)]

    @abstractmethod
    def state_width(self) -> int: ...

    @abstractmethod
    def begin(self, batch: int) -> None:
        """Sets the first pass's `token`, `position` and `slot`, and drafts any free token."""

    def advance(self, batch: int) -> None:
        """Sets the next pass's `position` and `slot`."""

    def draft_block(self, size: Size, passes: int) -> None:
        self._begin(size)
        for _ in range(passes):
            self.next_token(size)

    def _begin_block(self, size: Size) -> None:
        n = size.batch
        self.draft.tokens[:n], self.draft.confidence[:n] = NO_TOKEN.value, 0
        self.state[:n] = self.states[self.pool_indices[:n]]
        self._depth.fill_(self.free_tokens)
        self.begin(n)

    def _places(self, size: Size) -> Places:
        n = size.batch
        return Places(self.pool_indices[:n], self.position[:n], self.position[:n], self.slot[:n])

    def _draft_token(self, size: Size, forward: Forward) -> None:
        n = size.batch
        output = forward(self.token[:n], self.state[:n])
        token, confidence = self.likeliest(output.next_token_logits)
        self.token[:n], self.state[:n] = token, output.hidden_states
        self._write(self.draft.tokens[:n], token)
        self._write(self.draft.confidence[:n], confidence)
        self._depth.add_(1).clamp_(max=self.gamma - 1)  # the runs before a capture go on and on
        self.advance(n)

    def _write(self, block: Tensor, column: Tensor) -> None:
        block.index_copy_(1, self._depth, column[:, None])
