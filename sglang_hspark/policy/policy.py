"""All policy state, behind four verbs: admit a request; then each step plan, propose, commit.

Requests are known by their row in a pool. History, choice and budget shares stay on the device;
the host keeps only guesses, from results that the relay brings two steps late.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hspark_kernels.accept import Gains, accept
from hspark_kernels.allocate import Slots, allocate
from hspark_kernels.choose import Chains, choose
from hspark_kernels.common import NO_TOKEN, History
from hspark_kernels.lookup import lookup
from hspark_kernels.price import price
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.budget import next_survival, tier_and_price
from sglang_hspark.policy.relay import Relay

# Provisional, set by hand: a copied token is accepted with a chance of 0.42 after a run of 2
# tokens, 0.96 after 32 and 0.997 after 256.
COPY_WEIGHTS = (-1.2, 1.25)


class Shape(NamedTuple):
    pool: int  # request rows
    context: int  # the longest history
    vocab: int
    gamma: int
    chain: int  # the longest chain; at least gamma, and at least 2
    row_cap: int  # the largest tier


class Plan(NamedTuple):
    rows: NDArray[np.int64]  # the batch, by pool row
    tier: int
    price: float
    span: int  # no history in the batch is longer


class Proposal(NamedTuple):
    plan: Plan
    rows: Tensor
    chains: Chains
    slots: Slots


class Policy:
    def __init__(self, shape: Shape, curve: CostCurve, device: torch.device) -> None:
        self.shape, self.curve = shape, curve
        # Scratch for `accept`, past an end that overlap scheduling can overshoot by a token.
        capacity = shape.context + 1 + shape.chain + 1
        self.history = History(
            torch.zeros(shape.pool, capacity, dtype=torch.int32, device=device),
            *torch.zeros(3, shape.pool, dtype=torch.int32, device=device),
        )
        self._weights = torch.tensor(COPY_WEIGHTS, dtype=torch.float32, device=device)
        self._price = torch.zeros(1, dtype=torch.float32, device=device)
        self._relay: Relay[tuple[NDArray[np.int64], NDArray[np.int64]]] = Relay(device)
        self._tenancy = np.zeros(shape.pool, np.int64)  # counts a row's owners
        self._length = np.zeros(shape.pool, np.int64)  # at most one step behind the device's
        self._survival = np.zeros((shape.pool, shape.chain), np.float32)

    def admit(self, row: int, tokens: Sequence[int], anchor: Tensor, limit: int) -> None:
        """Give `row` to a request with `tokens` then `anchor` so far, and `limit` at the most."""
        ids = np.asarray(tokens, dtype=np.int64)
        ids = np.where((ids >= 0) & (ids < self.shape.vocab), ids, NO_TOKEN.value)
        staged = torch.from_numpy(ids.astype(np.int32))
        if self.history.tokens.is_cuda:
            staged = staged.pin_memory()
        self.history.tokens[row, : len(ids)].copy_(staged, non_blocking=True)
        self.history.tokens[row, len(ids)].copy_(anchor)
        self.history.length[row].fill_(len(ids) + 1)
        self.history.limit[row].fill_(min(limit, self.shape.context))
        self.history.cursor[row].fill_(0)
        self._tenancy[row] += 1
        self._length[row] = len(ids) + 1
        self._survival[row] = np.arange(self.shape.chain) < self.shape.gamma

    def plan(self, rows: Sequence[int]) -> Plan:
        """The step's tier and price, from what the host can know without waiting."""
        self._update_guesses()
        batch = np.asarray(rows, dtype=np.int64)
        length = self._length[batch]
        tier, slot_price = tier_and_price(
            self._survival[batch], self.curve, int(length.sum()), self.shape.row_cap
        )
        span = min(int(length.max()) + self.shape.chain + 1, self.shape.context + 1)
        return Plan(batch, tier, slot_price, span)

    def propose(
        self, plan: Plan, rows: Tensor, block: Tensor, confidence: Tensor, greedy: Tensor
    ) -> Proposal:
        """Each request's chain and its share of the tier, given DSpark's `block` [batch, gamma].

        `rows` is `plan.rows` on the device. A request that is not `greedy` sampled its block.
        """
        self._price.fill_(plan.price)
        candidates = lookup(self.history, rows, block, self.shape.chain, plan.span)
        survival = price(candidates, confidence, greedy, self._weights)
        chains = choose(candidates, survival, greedy, self._price)
        return Proposal(plan, rows, chains, allocate(chains.survival, plan.tier - len(rows)))

    def commit(self, proposal: Proposal, verdicts: Tensor) -> Gains:
        """Accept against the target's `verdicts`, one for each row of the tier."""
        plan, rows, chains, slots = proposal
        gains = accept(self.history, rows, chains, slots, verdicts)
        label = plan.rows, self._tenancy[plan.rows]
        self._relay.send(label, chains.survival, chains.graft, slots.granted, gains.length)
        return gains

    def _update_guesses(self) -> None:
        if (results := self._relay.receive()) is None:
            return
        (rows, tenancy), (survival, graft, granted, gained) = results
        stayed = tenancy == self._tenancy[rows]
        unbroken = (gained > granted) & (granted > graft)
        self._survival[rows[stayed]] = next_survival(survival, gained, unbroken)[stayed]
        self._length[rows[stayed]] += gained[stayed]
