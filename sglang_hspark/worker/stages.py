"""Our three stretches of device work in a step: select, judge and commit.

They run as they stand here, or are captured in graphs. What passes between a stretch and
SGLang's passes goes through buffers that never move.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hspark_kernels.accept import Gains
from hspark_kernels.pack import Extents, Places, Rows, pack
from sglang_hspark.policy.policy import Policy, Proposal
from sglang_hspark.worker.memory import ROWS_AT_ONCE
from sglang_hspark.worker.sampling import Mode, Settings, verdicts_for

Adjuster = Callable[[Tensor, Rows], object]  # changes some rows' logits in place, as float32


class Block(NamedTuple):
    """DSpark's draft."""

    tokens: Tensor  # int64 [batch, gamma]
    confidence: Tensor  # float32 [batch, gamma]
    greedy: Tensor  # bool [batch]
    logits: Tensor | None  # [batch, gamma, vocab]; None if no request sampled its tokens


class Selection(NamedTuple):
    proposal: Proposal
    before: Tensor  # int64 [batch]; tokens in the KV cache


class Outcome(NamedTuple):
    gains: Gains
    after: Tensor  # int64 [batch]; tokens in the KV cache


class Stages:
    def __init__(self, policy: Policy, table: Tensor, slots: int) -> None:
        """`table` is SGLang's, of KV slots; `slots` the largest batch that a graph pads to."""
        self.policy, self.table = policy, table
        tier = policy.shape.row_cap
        self._rows = Rows(*(table.new_zeros(tier, dtype=torch.int64) for _ in Rows._fields))
        self.extents = Extents(table.new_zeros(slots), table.new_zeros(slots + 1))
        self.verdicts = table.new_zeros(tier, dtype=torch.int64)
        self._no_tokens, self._no_confidence = policy.empty_block(slots)
        self._all_greedy = table.new_ones(slots, dtype=torch.bool)

    def no_block(self, batch: int) -> Block:
        """For a step in which DSpark does not run."""
        tokens, confidence = self._no_tokens[:batch], self._no_confidence[:batch]
        return Block(tokens, confidence, self._all_greedy[:batch], None)

    def rows(self, tier: int, first: int = 0) -> Rows:
        return Rows(*(field[first:tier] for field in self._rows))

    def select(self, places: Places, block: Block, span: int, tier: int) -> Selection:
        """Chooses the chains and packs them. `span` and `tier` are the plan's, or more."""
        greedy = block.greedy if block.logits is not None else self._all_greedy[: len(block.greedy)]
        # The rows and lengths may lie in a buffer that the target's pass then takes over.
        row, before = torch.stack([places.row, places.before])
        proposal = self.policy.propose(row, block.tokens, block.confidence, greedy, span)
        chains = proposal.chains
        sampled = chains.graft if block.logits is not None else torch.zeros_like(chains.graft)
        pack(self.rows(tier), self.extents, places, chains.tokens, sampled, proposal.slots)
        return Selection(proposal, before)

    def judge(
        self,
        logits: Tensor,
        mode: Mode,
        settings: Settings,
        drafter: Tensor | None,
        adjusters: Sequence[Adjuster] = (),
        observer: Callable[[Tensor, Rows, Tensor], None] | None = None,
        seeded: Callable[[Tensor, Rows], Tensor] | None = None,
    ) -> None:
        """Writes `verdicts`: our own draws, or those of `seeded`."""
        plain = not (adjusters or observer or seeded)
        copies = not plain or mode in (Mode.TOP_K_P, Mode.MIN_P) or not logits.is_cuda
        step, sampling = ROWS_AT_ONCE if copies else len(logits), (mode, settings, drafter)
        for first in range(0, len(logits), step):
            some = logits[first : first + step]
            some, rows = some if plain else some.float(), self.rows(first + len(some), first)
            for adjust in adjusters:
                adjust(some, rows)
            verdicts = seeded(some, rows) if seeded else verdicts_for(some, rows, *sampling)
            self.verdicts[first : first + len(some)] = verdicts
            if observer is not None:
                observer(some, rows, verdicts)

    def commit(self, selection: Selection) -> Outcome:
        gains = self.policy.commit(selection.proposal, self.verdicts)
        return Outcome(gains, selection.before + gains.length)
