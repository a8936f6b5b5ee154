"""All policy state, behind a few verbs: admit a request; then plan, propose, commit and report.

Requests are known by their row in a pool. History, choice and budget shares stay on the device;
the host keeps only guesses, from results that the relay brings two steps late.

`propose` and `commit` are captured in CUDA graphs, so they touch only tensors that never move. A
graph pads the batch with a row that was never admitted, for which they change nothing.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hspark_kernels.accept import Gains, accept
from hspark_kernels.allocate import Slots, allocate
from hspark_kernels.choose import Chains, choose
from hspark_kernels.common import NO_TOKEN, History
from hspark_kernels.learn import learn
from hspark_kernels.lookup import Candidates, Search, lookup
from hspark_kernels.model import TERMS, Model
from hspark_kernels.price import Prices, price
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.budget import costs_of, tier_and_price
from sglang_hspark.policy.calibration import Calibration
from sglang_hspark.policy.forecast import Forecast, Ints, demand_of
from sglang_hspark.policy.relay import Relay
from sglang_hspark.policy.respelling import Respeller, room_for
from sglang_hspark.policy.settings import HSPARK, Setting

if TYPE_CHECKING:
    from tokenizers import Tokenizer

QUOTING_RUN = 16  # from this run on, tokens quote the history and call for no respelling


class Shape(NamedTuple):
    pool: int  # request rows
    context: int  # the longest history
    vocab: int
    gamma: int
    chain: int  # the longest chain; at least gamma, and at least 2
    row_cap: int  # the largest tier


class Plan(NamedTuple):
    rows: Ints  # the batch, by pool row
    tier: int
    price: float
    span: int  # no history in the batch is longer, with its respellings
    cases: Ints  # how the forecast saw each request


class Proposal(NamedTuple):
    rows: Tensor
    chains: Chains
    slots: Slots


class Policy:
    def __init__(
        self,
        shape: Shape,
        curve: CostCurve,
        device: torch.device,
        setting: Setting = HSPARK,
        calibration: Calibration | None = None,
        tokenizer: "Tokenizer | None" = None,
    ) -> None:
        """The calibration defaults to the shipped one. With no tokenizer nothing is respelled."""
        self.shape, self.curve, self.setting = shape, curve, setting
        ideas = setting.ideas
        self._search = Search(
            setting.shortest_match, setting.longest_match, "grafts" in ideas, "cursor" in ideas
        )
        self._respeller = None
        if tokenizer is not None and "respelling" in ideas:
            self._respeller = Respeller(tokenizer, shape.pool, shape.vocab)
        # Scratch for `accept`, past an end that overlap scheduling can overshoot by a token.
        capacity = shape.context + 1 + shape.chain + 1
        room = room_for(shape.context) if self._respeller else 0
        self.history = History.empty(shape.pool, room, capacity, device)
        prior = getattr(calibration or Calibration.load(), setting.prior)
        weights = [getattr(prior, term) for term in TERMS]
        self.model = Model.unlearned(torch.tensor(weights, dtype=torch.float32, device=device))
        # The three costs of `choose`, then the two sizes of `allocate`.
        self._terms = torch.zeros(5, dtype=torch.float32, device=device)
        self._relay: Relay[tuple[Plan, Ints, Ints]] = Relay(device)
        self._forecast = Forecast(shape.pool, shape.gamma, shape.chain, "forecast" in ideas)
        self._tenancy = np.zeros(shape.pool, np.int64)  # counts a row's owners
        self._start = np.zeros(shape.pool, np.int64)
        self._length = np.zeros(shape.pool, np.int64)  # at most one step behind the device's
        self._limit = np.zeros(shape.pool, np.int64)
        self._gained = np.zeros(shape.pool, np.int64)  # in the last step whose results came

    def reset(self) -> None:
        """Forget, in place, whatever past steps taught: the start-up steps are not traffic."""
        self._relay = Relay(self._terms.device)
        self._forecast.reset()
        for learned in self.model[1:]:
            learned.zero_()
        if self._respeller:
            self._respeller.reset()

    def admit(self, row: int, tokens: Sequence[int], anchor: Tensor, limit: int) -> None:
        """Give `row` to a request with `tokens` then `anchor` so far, and `limit` at the most."""
        history, ids = self.history, self._write(row, 0, np.asarray(tokens, dtype=np.int64))
        history.tokens[row, len(ids)].copy_(anchor)
        history.start[row].fill_(0)
        history.prompt[row].fill_(len(ids))
        history.length[row].fill_(len(ids) + 1)
        self._limit[row] = limit = min(limit, self.shape.context)
        history.limit[row].fill_(limit)
        history.cursor[row].fill_(0)
        self._tenancy[row] += 1
        self._start[row], self._length[row] = 0, len(ids) + 1
        self._forecast.admit(row)
        if self._respeller:
            self._respeller.admit(row, ids)

    def plan(self, rows: Sequence[int], tier: int | None = None) -> Plan:
        """The step's price and, unless dictated, its `tier`, from what the host can know without
        waiting. Both are sent to the device."""
        self._take_in_results()
        batch, shape = np.asarray(rows, dtype=np.int64), self.shape
        size, context = len(batch), int(self._length[batch].sum())
        row_ms, overhead, per_token = (
            costs_of(self.curve, size, shape.row_cap)
            if "savings" in self.setting.ideas
            else (None, 0.0, 0.0)
        )
        demand, cases = self._forecast.guess(
            batch, overhead + per_token * context / size, self._room(batch)
        )
        best, slot_price = tier_and_price(demand, self.curve, size, context, shape.row_cap, row_ms)
        tier = tier or best
        if self._respeller:
            step_ms = float(self.curve.step_ms(np.array([tier]), size, context)[0])
            for row, ids in self._respeller.advance(step_ms):
                self._prepend(row, ids)
        terms = slot_price, overhead, per_token, size, tier
        staged = torch.tensor(terms, dtype=torch.float32, pin_memory=self._terms.is_cuda)
        self._terms.copy_(staged, non_blocking=True)
        length = np.minimum(self._length[batch] + shape.chain + 1, shape.context + 1)
        return Plan(batch, tier, slot_price, int((length - self._start[batch]).max()), cases)

    def propose(
        self, rows: Tensor, block: Tensor, confidence: Tensor, greedy: Tensor, span: int
    ) -> Proposal:
        """Each request's chain and its share of the tier, given DSpark's `block` [batch, gamma].

        `rows` is the plan's, on the device, and `span` about the plan's or more. A request that
        is not `greedy` sampled its block.
        """
        candidates = lookup(self.history, rows, block, self.shape.chain, span, self._search)
        prices = self._price(candidates, confidence, greedy)
        chains = choose(candidates, prices, greedy, self.history.length, rows, self._terms[:3])
        return Proposal(rows, chains, allocate(chains.bid, self._terms[3:]))

    def commit(self, proposal: Proposal, verdicts: Tensor) -> Gains:
        """Accept against the target's `verdicts`, one for each row of the tier, and learn."""
        gains = accept(self.history, *proposal, verdicts)
        if "learning" in self.setting.ideas:
            learn(self.model, proposal.chains, proposal.slots.granted, gains)
        return gains

    def report(self, plan: Plan, proposal: Proposal, gains: Gains) -> None:
        """Start the step's results, without their padding, on their way to the host."""
        _, chains, slots = proposal
        results = chains.bid, chains.graft, chains.match, slots.granted, gains.length, gains.tokens
        self._relay.send((plan, self._tenancy[plan.rows], self._room(plan.rows)), *results)

    def _room(self, rows: Ints) -> Ints:
        """Draft tokens that fit under each limit, before the gain of the step in flight."""
        return self._limit[rows] - self._length[rows] - 1

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        disagreement = "disagreement" in self.setting.ideas
        return price(candidates, confidence, greedy, self.model, disagreement)

    def _take_in_results(self) -> None:
        if (results := self._relay.receive()) is None:
            return
        (plan, tenancy, room), (bid, graft, match, granted, gained, tokens) = results
        demand = demand_of(bid)
        self._forecast.observe(plan.cases, demand, room - self._gained[plan.rows])
        self._gained[plan.rows] = gained
        stayed = tenancy == self._tenancy[plan.rows]
        rows, run = plan.rows[stayed], (match + gained - 1 - graft) * (gained > graft)
        self._forecast.follow(rows, demand[stayed], run[stayed], (gained > granted)[stayed])
        self._length[rows] += gained[stayed]
        if self._respeller:
            wrote = stayed & (run < QUOTING_RUN)
            self._respeller.notice(
                plan.rows[wrote], tokens[wrote, : QUOTING_RUN + self.shape.gamma]
            )

    def _prepend(self, row: int, ids: NDArray[np.int32]) -> None:
        """Puts as much of the end of `ids` as there is room for before the row's history."""
        if (space := self.history.room + int(self._start[row])) > 0:
            text = np.append(ids, NO_TOKEN.value)[-space:]
            self._start[row] = start = int(self._start[row]) - len(text)
            self._write(row, start, text)
            self.history.start[row].fill_(start)

    def _write(self, row: int, position: int, tokens: Ints) -> NDArray[np.int32]:
        """Returns what was written: ids that the target cannot embed are never drafted."""
        known = (tokens >= 0) & (tokens < self.shape.vocab)
        ids = np.where(known, tokens, NO_TOKEN.value).astype(np.int32)
        staged, column = torch.from_numpy(ids), self.history.room + position
        if self.history.table.is_cuda:
            staged = staged.pin_memory()
        self.history.table[row, column : column + len(ids)].copy_(staged, non_blocking=True)
        return ids
