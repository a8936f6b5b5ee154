"""All policy state, behind a few verbs: admit a request; then plan, propose, commit and report.

Requests are known by their row in a pool. History, choice and budget shares stay on the device;
the host keeps only guesses, from results that the relay brings two steps late.

`propose` and `commit` are captured in CUDA graphs, so they touch only tensors that never move. A
graph pads the batch with a row that was never admitted, for which they change nothing.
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
        self.history.length.fill_(1)  # a history always has an anchor, the padding's too
        self._weights = torch.tensor(COPY_WEIGHTS, dtype=torch.float32, device=device)
        self._terms = torch.zeros(3, dtype=torch.float32, device=device)  # price, requests, tier
        self._relay: Relay[tuple[NDArray[np.int64], NDArray[np.int64]]] = Relay(device)
        self._tenancy = np.zeros(shape.pool, np.int64)  # counts a row's owners
        self._length = np.zeros(shape.pool, np.int64)  # at most one step behind the device's
        self._survival = np.zeros((shape.pool, shape.chain), np.float32)

    def reset(self) -> None:
        """Forget, in place, whatever past steps taught: the start-up steps are not traffic."""
        self._relay = Relay(self._terms.device)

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

    def plan(self, rows: Sequence[int], tier: int | None = None) -> Plan:
        """The step's price and, unless dictated, its `tier`, from what the host can know without
        waiting. Both are sent to the device."""
        self._update_guesses()
        batch = np.asarray(rows, dtype=np.int64)
        length = self._length[batch]
        best, slot_price = tier_and_price(
            self._survival[batch], self.curve, int(length.sum()), self.shape.row_cap
        )
        span = min(int(length.max()) + self.shape.chain + 1, self.shape.context + 1)
        plan = Plan(batch, tier or best, slot_price, span)
        terms = plan.price, len(batch), plan.tier
        staged = torch.tensor(terms, dtype=torch.float32, pin_memory=self._terms.is_cuda)
        self._terms.copy_(staged, non_blocking=True)
        return plan

    def propose(
        self, rows: Tensor, block: Tensor, confidence: Tensor, greedy: Tensor, span: int
    ) -> Proposal:
        """Each request's chain and its share of the tier, given DSpark's `block` [batch, gamma].

        `rows` is the plan's, on the device, and `span` at least the plan's. A request that is not
        `greedy` sampled its block.
        """
        candidates = lookup(self.history, rows, block, self.shape.chain, span)
        survival = price(candidates, confidence, greedy, self._weights)
        chains = choose(candidates, survival, greedy, self._terms[:1])
        return Proposal(rows, chains, allocate(chains.survival, self._terms[1:]))

    def commit(self, proposal: Proposal, verdicts: Tensor) -> Gains:
        """Accept against the target's `verdicts`, one for each row of the tier."""
        return accept(self.history, *proposal, verdicts)

    def report(self, plan: Plan, proposal: Proposal, gains: Gains) -> None:
        """Start the step's results, without their padding, on their way to the host."""
        _, chains, slots = proposal
        label = plan.rows, self._tenancy[plan.rows]
        self._relay.send(label, chains.survival, chains.graft, slots.granted, gains.length)

    def _update_guesses(self) -> None:
        if (results := self._relay.receive()) is None:
            return
        (rows, tenancy), (survival, graft, granted, gained) = results
        stayed = tenancy == self._tenancy[rows]
        unbroken = (gained > granted) & (granted > graft)
        self._survival[rows[stayed]] = next_survival(survival, gained, unbroken)[stayed]
        self._length[rows[stayed]] += gained[stayed]
