"""All policy state, behind a few verbs: admit a request; then plan, propose, commit and report.

Requests are known by their row in a pool. History, choice and budget shares stay on the device;
the host keeps only guesses, from results that the relay brings two steps late.

`propose` and `commit` are captured in CUDA graphs, so they touch only tensors that never move. A
graph pads the batch with a row that was never admitted, for which they change nothing.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hspark_kernels.accept import Gains, accept
from hspark_kernels.allocate import Slots, allocate
from hspark_kernels.choose import DEPTHS, Chains, choose
from hspark_kernels.common import NO_TOKEN, History
from hspark_kernels.learn import learn
from hspark_kernels.lookup import Candidates, Search, lookup
from hspark_kernels.model import TERMS, Model
from hspark_kernels.price import Prices, price
from sglang_hspark.cost.curve import CostCurve, Load
from sglang_hspark.policy.calibration import Calibration
from sglang_hspark.policy.forecast import Ints, demand_of
from sglang_hspark.policy.planner import Planner
from sglang_hspark.policy.relay import Relay
from sglang_hspark.policy.respelling import Respeller, room_for
from sglang_hspark.policy.resting import Rests
from sglang_hspark.policy.settings import HSPARK, Setting
from sglang_hspark.wishes import LEAD_IN, NO_WISH, Wishes, prediction_room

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
    drafter: bool = True  # else the lookup is alone

    def history_columns(self, respells: bool) -> tuple[int, int]:
        """The tokens that a row of the history holds before its prompt, and from there on."""
        room = room_for(self.context) * respells + prediction_room(self.context)
        # Scratch for `accept`, past an end that overlap scheduling can overshoot by a token.
        return room, self.context + 1 + self.chain + 1

    @property
    def history_bytes(self) -> int:
        """The most that the history takes on the device."""
        return self.pool * sum(self.history_columns(respells=True)) * torch.int32.itemsize


class Plan(NamedTuple):
    rows: Ints  # the batch, by pool row
    tier: int
    price: float  # the survival at which a typical token is worth its slot
    span: int  # no history in the batch is longer, with what lies before its prompt
    cases: Ints  # how the forecast saw each request
    drafts: bool  # whether DSpark runs. If not, `propose` is given the `empty_block`
    contexts: Ints  # tokens that each request holds, but for the gain of the step in flight
    rests: bool = False  # if so nothing is looked up, and the block is each request's chain

    @property
    def bare(self) -> bool:
        """Neither drafter runs, as in plain decoding."""
        return self.rests and not self.drafts

    @property
    def load(self) -> Load:
        """As if its requests were all alike."""
        context = int(self.contexts.sum())
        return Load(self.tier, len(self.rows), context, self.drafts, rests=self.rests)

    def load_with(self, curve: CostCurve, contexts: Ints, granted: Ints) -> Load:
        """As the step ran, once its requests' true `contexts` and their grants are known."""
        known = {"tier": self.tier, "drafts": self.drafts, "rests": self.rests}
        return curve.load_of(contexts, granted + 1, **known)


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
        room, capacity = shape.history_columns(respells=bool(self._respeller))
        self.history = History.empty(shape.pool, room, capacity, device)
        prior = getattr(calibration or Calibration.load(), setting.prior)
        weights = [getattr(prior, term) for term in TERMS]
        self.model = Model.unlearned(torch.tensor(weights, dtype=torch.float32, device=device))
        # One copy a step brings the two sizes of `allocate` and both kinds of cost for `choose`.
        parts = [2, DEPTHS.value + 2 * shape.chain, 2 * shape.pool]
        self._terms = torch.zeros(sum(parts), dtype=torch.float32, device=device)
        self._sizes, self._costs, own_costs = self._terms.split(parts)
        self._own_costs = own_costs.view(shape.pool, 2)
        self._relay: Relay[tuple[Plan, Ints, Ints]] = Relay(device)
        self._planner = Planner(shape.pool, shape.gamma, shape.chain, shape.row_cap, setting)
        self._forecast = self._planner.forecast
        self._rests = Rests(self.history, shape.chain)
        self._rest: Plan | None = None  # the step in hand, if it rests. One in a graph never does
        self._tenancy = np.zeros(shape.pool, np.int64)  # counts a row's owners
        self._start = np.zeros(shape.pool, np.int64)
        self._length = np.zeros(shape.pool, np.int64)  # at most one step behind the device's
        self._limit = np.zeros(shape.pool, np.int64)
        self._gained = np.zeros(shape.pool, np.int64)  # in the last step whose results came
        self.finished = Load(1, 1, 0)  # that step, as it ran
        self._speculates = np.zeros(shape.pool, bool)
        self._allowed = np.full(shape.pool, shape.chain + 1)
        self._width = np.zeros(shape.pool, np.int32)  # as the device has it

    def reset(self) -> None:
        """Forget, in place, whatever past steps taught: the start-up steps are not traffic."""
        self._relay = Relay(self._terms.device)
        self._planner.reset()
        for learned in self.model[1:]:
            learned.zero_()
        if self._respeller:
            self._respeller.reset()

    def admit(
        self, row: int, tokens: Sequence[int], anchor: Tensor, limit: int, wishes: Wishes = NO_WISH
    ) -> None:
        """Give `row` to a request with `tokens` then `anchor` so far, and `limit` at the most."""
        history, ids = self.history, self._write(row, 0, np.asarray(tokens, dtype=np.int64))
        history.tokens[row, len(ids)].copy_(anchor)
        history.start[row].fill_(0)
        history.prompt[row].fill_(len(ids))
        history.length[row].fill_(len(ids) + 1)
        self._limit[row] = limit = min(limit, self.shape.context)
        history.limit[row].fill_(limit)
        predicted = wishes.prediction[: self.shape.context]
        history.copies[row].fill_(wishes.copy * (2 if predicted and self._search.cursor else 1))
        self._tenancy[row] += 1
        self._start[row], self._length[row] = 0, len(ids) + 1
        self._speculates[row] = wishes.speculation
        if predicted:
            # After the tokens that lead up to it, so that its first token is already a match.
            self._prepend(row, np.concatenate([ids[-LEAD_IN:], predicted]))
            history.mark[row].fill_(len(ids))
        history.cursor[row].fill_(-len(predicted) - bool(predicted))
        self._planner.admit(row, len(ids), bool(predicted))
        if self._respeller:
            self._respeller.admit(row, ids)

    def narrow(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        """From the next plan on, each of `rows` has at most so many rows in a step."""
        self._allowed[rows] = widths

    def plan(self, rows: Sequence[int], tier: int | None = None) -> Plan:
        """From what the host can know without waiting. The tier and the costs are sent to the
        device. A step whose `tier` is dictated drafts if it may."""
        self._take_in_results()
        batch, shape = np.asarray(rows, dtype=np.int64), self.shape
        size, contexts = len(batch), self._length[batch]
        self._send_widths(batch)
        room = np.minimum(self._room(batch), self._width[batch] - 1)
        drafts = shape.drafter and bool(self._speculates[batch].any())
        known = {"tier": tier or shape.row_cap, "drafts": drafts, "filled": math.inf}
        most = self.curve.load_of(contexts, np.ones_like(batch), **known)
        step = self._planner.decide(self.curve, batch, contexts, room, most, fixed=tier is not None)
        if self._respeller:
            for row, ids in self._respeller.advance(step.ms):
                self._prepend(row, ids)
        own_costs = np.zeros((shape.pool, 2))
        own_costs[batch] = step.own_costs
        terms = (size, step.load.tier), step.costs, own_costs.ravel()
        _send(np.concatenate(terms, dtype=np.float32), self._terms)
        length = np.minimum(contexts + shape.chain + 1, shape.context + 1)
        span = int((length - self._start[batch]).max())
        tier, drafts = step.load.tier, step.load.drafts
        return self.adopt(
            Plan(batch, tier, step.price, span, step.cases, drafts, contexts, step.load.rests)
        )

    def adopt(self, plan: Plan) -> Plan:
        """Run the last plan with another choice of drafters."""
        self._rest = plan if plan.rests else None
        return plan

    def empty_block(self, batch: int) -> tuple[Tensor, Tensor]:
        """The tokens and confidences [batch, gamma] of a drafter that did not run."""
        confidence = self._terms.new_zeros(batch, self.shape.gamma)
        return torch.full_like(confidence, NO_TOKEN.value, dtype=torch.int64), confidence

    def propose(
        self, rows: Tensor, block: Tensor, confidence: Tensor, greedy: Tensor, span: int
    ) -> Proposal:
        """Each request's chain and its share of the tier, given DSpark's `block` [batch, gamma].

        `rows` is the plan's, on the device, and `span` about the plan's or more. A request that
        is not `greedy` sampled its block.
        """
        if rest := self._rest:
            if rest.bare:
                return Proposal(rows, *self._rests.anchors(len(rows)))
            chains = self._rests.blocks(rows, block, confidence)
            return Proposal(rows, chains, allocate(chains.bid, self._sizes))
        candidates = lookup(self.history, rows, block, self.shape.chain, span, self._search)
        prices = self._price(candidates, confidence, greedy)
        chains = choose(candidates, prices, greedy, self._own_costs, rows, self._costs)
        return Proposal(rows, chains, allocate(chains.bid, self._sizes))

    def commit(self, proposal: Proposal, verdicts: Tensor) -> Gains:
        """Accept against the target's `verdicts`, one for each row of the tier, and learn."""
        gains = accept(self.history, *proposal, verdicts)
        if "learning" in self.setting.ideas and not self._rest:
            learn(self.model, proposal.chains, proposal.slots.granted, gains)
        return gains

    def report(self, plan: Plan, proposal: Proposal, gains: Gains) -> None:
        """Start the step's results, without their padding, on their way to the host."""
        _, chains, slots = proposal
        results = chains.asks, chains.graft, chains.match, slots.granted, gains.length, gains.tokens
        self._relay.send((plan, self._tenancy[plan.rows], self._room(plan.rows)), *results)

    def _room(self, rows: Ints) -> Ints:
        """Draft tokens that fit under each limit, before the gain of the step in flight."""
        return (self._limit[rows] - self._length[rows] - 1) * self._speculates[rows]

    def _send_widths(self, rows: Ints) -> None:
        widths = np.where(self._speculates[rows], self._allowed[rows], 1)
        if (widths != self._width[rows]).any():
            self._width[rows] = widths
            _send(self._width.copy(), self.history.width)

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        disagreement = "disagreement" in self.setting.ideas
        return price(candidates, confidence, greedy, self.model, disagreement)

    def _take_in_results(self) -> None:
        if (results := self._relay.receive()) is None:
            return
        (plan, tenancy, room), (asks, graft, match, granted, gained, tokens) = results
        stayed = tenancy == self._tenancy[plan.rows]
        rows, run = plan.rows[stayed], (match + gained - 1 - graft) * (gained > graft)
        if not plan.rests:
            demand = demand_of(asks)
            self._forecast.observe(plan.cases, demand, room - self._gained[plan.rows])
            self._planner.observe(plan.cases, plan.drafts, granted, gained, run)
            self._forecast.follow(rows, demand[stayed], run[stayed], (gained > granted)[stayed])
        contexts = np.where(stayed, self._length[plan.rows], plan.contexts)
        self.finished = plan.load_with(self.curve, contexts, granted)
        self._gained[plan.rows] = gained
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
        column = self.history.room + position
        _send(ids, self.history.table[row, column : column + len(ids)])
        return ids


def _send(values: NDArray[Any], target: Tensor) -> None:
    """To the device, without waiting for it."""
    staged = torch.from_numpy(values)
    target.copy_(staged.pin_memory() if target.is_cuda else staged, non_blocking=True)
