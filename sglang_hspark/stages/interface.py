"""What the decode step asks of the stages, and the buffers that they share with the target."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from hspark_kernels.pack import BatchPositions, QueryOffsets, Rows
from sglang_hspark.drafters.interface import Draft, Verified
from sglang_hspark.policy.policy import Proposal, Shape
from sglang_hspark.stages.sampling import Mode, SamplingParams

Adjuster = Callable[[Tensor, Rows], object]  # changes some rows' logits in place, as float32


class Buffers:
    """They never move, so a graph can read them by address."""

    def __init__(self, shape: Shape, table: Tensor, batch: int) -> None:
        """`table` is SGLang's, of KV slots. No graph pads a batch past `batch` requests."""
        self.table, tier = table, shape.row_cap
        self._rows = Rows(*(table.new_zeros(tier, dtype=torch.int64) for _ in Rows._fields))
        self.query_offsets = QueryOffsets(table.new_zeros(batch), table.new_zeros(batch + 1))
        self.target_tokens = table.new_zeros(tier, dtype=torch.int64)
        self._empty = Draft.empty(batch, shape.gamma, table.device)

    @property
    def verified(self) -> Verified:
        return Verified(self.table, self._rows, self.query_offsets, self.target_tokens)

    def rows(self, tier: int, first: int = 0) -> Rows:
        return Rows(*(field[first:tier] for field in self._rows))

    def empty_draft(self, batch: int) -> Draft:
        tokens, confidence, greedy, logits, origin = self._empty
        return Draft(tokens[:batch], confidence[:batch], greedy[:batch], logits, origin)


class Selection(NamedTuple):
    proposal: Proposal
    before: Tensor  # int64 [batch]; tokens in the KV cache


class Sampling(NamedTuple):
    """How a batch's target tokens are found. Only a few requests need the last three."""

    mode: Mode
    params: SamplingParams
    draft_logits: Tensor | None
    adjusters: Sequence[Adjuster] = ()
    observer: Callable[[Tensor, Rows, Tensor], None] | None = None  # of logits and their tokens
    seeded: Callable[[Tensor, Rows], Tensor] | None = None  # samples in place of our kernel

    @property
    def is_plain(self) -> bool:
        return not (self.adjusters or self.observer or self.seeded)


class Outcome(NamedTuple):
    acceptance: AcceptResult
    after: Tensor  # int64 [batch]; tokens in the KV cache


class Stages(Protocol):
    """A step calls these three in turn. The target's pass comes after the first."""

    def select(self, positions: BatchPositions, draft: Draft, span: int, tier: int) -> Selection:
        """Looks up, prices and chooses the chains, and packs them into the buffers' rows. `span`
        and `tier` are the plan's, or more."""

    def sample(self, logits: Tensor, sampling: Sampling) -> None:
        """Writes the buffers' `target_tokens`, one for each row of the `logits`."""

    def commit(self, selection: Selection) -> Outcome:
        """Accepts each chain as far as it equals the target tokens, and learns from that."""
