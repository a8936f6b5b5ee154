"""All policy state, behind a few verbs: admit a request; then plan, propose, commit and report.

Requests are known by their index in a pool. History, choice and budget shares stay on the device;
the host keeps only guesses, from results that the relay brings two steps late.

`propose` and `commit` are captured in CUDA graphs, so they touch only tensors that never move. A
graph pads the batch with an index that was never admitted, for which they change nothing.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hspark_kernels.accept import AcceptResult, accept
from hspark_kernels.allocate import Grants, allocate
from hspark_kernels.choose import DEPTHS, Chains, choose
from hspark_kernels.common import NO_TOKEN, History
from hspark_kernels.learn import learn
from hspark_kernels.lookup import Candidates, Search, lookup
from hspark_kernels.model import TERMS, Model
from hspark_kernels.price import Prices, price
from sglang_hspark.cost.curve import CostCurve, Load
from sglang_hspark.policy.calibration import Calibration
from sglang_hspark.policy.config import HSPARK, PolicyConfig
from sglang_hspark.policy.forecast import Ints, demand_of
from sglang_hspark.policy.planner import Planner
from sglang_hspark.policy.relay import Relay
from sglang_hspark.policy.respelling import Respeller, room_for
from sglang_hspark.request_options import DEFAULT_OPTIONS, LEAD_IN, RequestOptions, prediction_room

if TYPE_CHECKING:
    from tokenizers import Tokenizer

QUOTING_RUN = 16  # from this run on, tokens quote the history and call for no respelling


class Shape(NamedTuple):
    pool: int  # requests
    context: int  # the longest history
    vocab: int
    gamma: int
    chain: int  # the longest chain; at least gamma, and at least 2
    row_cap: int  # the largest tier
    drafter: bool = True  # else the lookup is alone
    widths: tuple[int, ...] = ()  # of even verification, in rising order. With none, it is packed

    def history_columns(self, respells: bool) -> tuple[int, int]:
        """The tokens that a request's history holds before its prompt, and from there on."""
        room = room_for(self.context) * respells + prediction_room(self.context)
        # Scratch for `accept`, past an end that overlap scheduling can overshoot by a token.
        return room, self.context + 1 + self.chain + 1

    @property
    def history_bytes(self) -> int:
        """The most that the history takes on the device."""
        return self.pool * sum(self.history_columns(respells=True)) * torch.int32.itemsize


class Plan(NamedTuple):
    pool_indices: Ints  # the batch, by pool index
    tier: int
    price: float  # the survival at which a typical token is worth its row
    span: int  # no history in the batch is longer, with what lies before its prompt
    cases: Ints  # how the forecast saw each request
    drafts: float  # the share of the drafter's passes that run. See `CostCurve.drafted_tokens`
    contexts: Ints  # tokens that each request holds, but for what the step in flight will add
    width: int = 0  # rows that every request has, or 0 if chains are packed

    def rows(self, granted: Ints) -> Ints:
        """That each request is charged for."""
        return np.maximum(granted + 1, self.width)

    @property
    def load(self) -> Load:
        """As if its requests were all alike."""
        context = int(self.contexts.sum())
        return Load(self.tier, len(self.pool_indices), context, self.drafts)

    def load_with(self, curve: CostCurve, contexts: Ints, granted: Ints) -> Load:
        """As the step ran, once its requests' true `contexts` and their grants are known."""
        return curve.load_of(contexts, self.rows(granted), tier=self.tier, drafts=self.drafts)


class Proposal(NamedTuple):
    pool_indices: Tensor
    chains: Chains
    grants: Grants


def empty_block(batch: int, gamma: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens and confidences [batch, gamma] of a drafter that did not run."""
    confidence = torch.zeros(batch, gamma, dtype=torch.float32, device=device)
    return torch.full_like(confidence, NO_TOKEN.value, dtype=torch.int64), confidence


class Policy:
    def __init__(
        self,
        shape: Shape,
        curve: CostCurve,
        device: torch.device,
        config: PolicyConfig = HSPARK,
        calibration: Calibration | None = None,
        tokenizer: "Tokenizer | None" = None,
    ) -> None:
        """The calibration defaults to the shipped one. With no tokenizer nothing is respelled."""
        self.shape, self.curve, self.config = shape, curve, config
        ideas = config.ideas
        self._search, weights = Search(grafts=False), [0.0] * len(TERMS)
        if config.lookup:
            shortest, longest, fit = config.lookup
            self._search = Search(shortest, longest, "grafts" in ideas, "cursor" in ideas)
            prior = getattr(calibration or Calibration.load(), fit)
            weights = [getattr(prior, term) for term in TERMS]
        self._respeller = None
        if tokenizer is not None and "respelling" in ideas:
            self._respeller = Respeller(tokenizer, shape.pool, shape.vocab)
        room, capacity = shape.history_columns(respells=bool(self._respeller))
        self.history = History.empty(shape.pool, room, capacity, device)
        self.model = Model.unlearned(torch.tensor(weights, dtype=torch.float32, device=device))
        # One copy a step brings the sizes for `allocate` and both kinds of cost for `choose`.
        parts = [3, DEPTHS.value + 2 * shape.chain, 2 * shape.pool]
        self._terms = torch.zeros(sum(parts), dtype=torch.float32, device=device)
        self._sizes, self._costs, own_costs = self._terms.split(parts)
        self.width = self._sizes[2]  # the last plan's, on the device
        self._own_costs = own_costs.view(shape.pool, 2)
        self._relay: Relay[tuple[Plan, Ints, Ints]] = Relay(device)
        self._planner = Planner(
            shape.pool, shape.gamma, shape.chain, shape.row_cap, config, shape.widths
        )
        self._forecast = self._planner.forecast
        self._tenancy = np.zeros(shape.pool, np.int64)  # counts an index's owners
        self._start = np.zeros(shape.pool, np.int64)
        self._length = np.zeros(shape.pool, np.int64)  # at most one step behind the device's
        self._limit = np.zeros(shape.pool, np.int64)
        self._accept_lengths = np.zeros(shape.pool, np.int64)  # in the last step whose results came
        self.finished = Load(1, 1, 0)  # that step, as it ran
        self._speculates = np.zeros(shape.pool, bool)
        self._allowed = np.full(shape.pool, shape.chain + 1)
        self._width = np.zeros(shape.pool, np.int32)  # as the device has it

    def reset(self) -> None:
        """Forget, in place, all that was learned: the start-up steps are not traffic."""
        self._relay = Relay(self._terms.device)
        self._planner.reset()
        for learned in self.model[1:]:
            learned.zero_()
        if self._respeller:
            self._respeller.reset()

    def admit(
        self,
        pool_index: int,
        tokens: Sequence[int],
        anchor: Tensor,
        limit: int,
        options: RequestOptions = DEFAULT_OPTIONS,
    ) -> None:
        """A request has `tokens` and then `anchor` so far, and may reach `limit` tokens."""
        history, ids = self.history, self._write(pool_index, 0, np.asarray(tokens, dtype=np.int64))
        history.tokens[pool_index, len(ids)].copy_(anchor)
        history.start[pool_index].fill_(0)
        history.prompt[pool_index].fill_(len(ids))
        history.length[pool_index].fill_(len(ids) + 1)
        self._limit[pool_index] = limit = min(limit, self.shape.context)
        history.limit[pool_index].fill_(limit)
        predicted = options.prediction[: self.shape.context]
        copies = options.copy and self.config.lookup is not None
        history.copies[pool_index].fill_(copies * (2 if predicted and self._search.cursor else 1))
        self._tenancy[pool_index] += 1
        self._start[pool_index], self._length[pool_index] = 0, len(ids) + 1
        self._speculates[pool_index] = options.speculation
        if predicted:
            # After the tokens that lead up to it, so that its first token is already a match.
            self._prepend(pool_index, np.concatenate([ids[-LEAD_IN:], predicted]))
            history.mark[pool_index].fill_(len(ids))
        history.cursor[pool_index].fill_(-len(predicted) - bool(predicted))
        self._forecast.admit(pool_index)
        if self._respeller:
            self._respeller.admit(pool_index, ids)

    def append(self, pool_indices: Sequence[int], on_device: Tensor, tokens: Tensor) -> None:
        """Each of these requests got one more token outside a step. `on_device` has the indices."""
        history, lengths = self.history, self.history.length[on_device]
        history.tokens[on_device, lengths] = tokens.to(history.table.dtype)
        history.length[on_device] = (lengths + 1).clamp_(max=self.shape.context + 1)
        self._length[pool_indices] += 1

    def narrow(self, pool_indices: Sequence[int], widths: Sequence[int]) -> None:
        """From the next plan on, each of `pool_indices` has at most so many rows in a step."""
        self._allowed[pool_indices] = widths

    def plan(self, pool_indices: Sequence[int], tier: int | None = None) -> Plan:
        """From what the host can know without waiting. The tier and the costs are sent to the
        device. A step whose `tier` is dictated drafts if it may."""
        self._take_in_results()
        batch, shape = np.asarray(pool_indices, dtype=np.int64), self.shape
        size, contexts = len(batch), self._length[batch]
        self._send_widths(batch)
        room = np.minimum(self._room(batch), self._width[batch] - 1)
        drafts = shape.drafter and bool(self._speculates[batch].any())
        known = {"tier": tier or shape.row_cap, "drafts": drafts, "filled": math.inf}
        most = self.curve.load_of(contexts, np.ones_like(batch), **known)
        step = self._planner.decide(self.curve, batch, contexts, room, most, fixed=tier is not None)
        if self._respeller:
            for pool_index, ids in self._respeller.advance(step.ms):
                self._prepend(pool_index, ids)
        own_costs = np.zeros((shape.pool, 2))
        own_costs[batch] = step.own_costs
        terms = (size, step.load.tier, step.width), step.costs, own_costs.ravel()
        _send(np.concatenate(terms, dtype=np.float32), self._terms)
        length = np.minimum(contexts + shape.chain + 1, shape.context + 1)
        span = int((length - self._start[batch]).max())
        tier, drafts = step.load.tier, step.load.drafts
        return Plan(batch, tier, step.price, span, step.cases, drafts, contexts, step.width)

    def propose(
        self, pool_indices: Tensor, block: Tensor, confidence: Tensor, greedy: Tensor, span: int
    ) -> Proposal:
        """Each request's chain and its share of the tier, given the drafter's `block`.

        `pool_indices` is the plan's, on the device, and `span` about the plan's or more. A request
        that is not `greedy` sampled its block.
        """
        candidates = lookup(self.history, pool_indices, block, self.shape.chain, span, self._search)
        prices = self._price(candidates, confidence, greedy)
        chains = choose(candidates, prices, greedy, self._own_costs, pool_indices, self._costs)
        return Proposal(pool_indices, chains, allocate(chains.bid, self._sizes))

    def commit(self, proposal: Proposal, target_tokens: Tensor) -> AcceptResult:
        """Accept against the target's `target_tokens`, one for each row of the tier, and learn."""
        acceptance = accept(self.history, *proposal, target_tokens)
        if "learning" in self.config.ideas:
            learn(self.model, proposal.chains, proposal.grants.granted, acceptance)
        return acceptance

    def report(self, plan: Plan, proposal: Proposal, acceptance: AcceptResult) -> None:
        """Start the step's results, without their padding, on their way to the host."""
        _, chains, grants = proposal
        results = (
            chains.asks,
            chains.graft,
            chains.match,
            grants.granted,
            acceptance.length,
            acceptance.tokens,
        )
        self._relay.send(
            (plan, self._tenancy[plan.pool_indices], self._room(plan.pool_indices)), *results
        )

    def _room(self, pool_indices: Ints) -> Ints:
        """Draft tokens that fit under each limit, but for those of the step in flight."""
        return (self._limit[pool_indices] - self._length[pool_indices] - 1) * self._speculates[
            pool_indices
        ]

    def _send_widths(self, pool_indices: Ints) -> None:
        widths = np.where(self._speculates[pool_indices], self._allowed[pool_indices], 1)
        if (widths != self._width[pool_indices]).any():
            self._width[pool_indices] = widths
            _send(self._width.copy(), self.history.width)

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        disagreement = "disagreement" in self.config.ideas
        return price(candidates, confidence, greedy, self.model, disagreement)

    def _take_in_results(self) -> None:
        if (results := self._relay.receive()) is None:
            return
        (plan, tenancy, room), (asks, graft, match, granted, accept_lengths, tokens) = results
        stayed = tenancy == self._tenancy[plan.pool_indices]
        pool_indices, run = (
            plan.pool_indices[stayed],
            (match + accept_lengths - 1 - graft) * (accept_lengths > graft),
        )
        demand = demand_of(asks)
        self._forecast.observe(plan.cases, demand, room - self._accept_lengths[plan.pool_indices])
        if self.curve.drafts_serially:
            drafted = self.curve.drafted_tokens(plan.drafts, self.shape.gamma)
            self._planner.depths.observe(plan.cases, asks, graft, granted, accept_lengths, drafted)
        self._forecast.follow(
            pool_indices, demand[stayed], run[stayed], (accept_lengths > granted)[stayed]
        )
        contexts = np.where(stayed, self._length[plan.pool_indices], plan.contexts)
        self.finished = plan.load_with(self.curve, contexts, granted)
        self._accept_lengths[plan.pool_indices] = accept_lengths
        self._length[pool_indices] += accept_lengths[stayed]
        if self._respeller:
            wrote = stayed & (run < QUOTING_RUN)
            self._respeller.notice(
                plan.pool_indices[wrote], tokens[wrote, : QUOTING_RUN + self.shape.gamma]
            )

    def _prepend(self, pool_index: int, ids: NDArray[np.int32]) -> None:
        """Puts as much of the end of `ids` as there is room for before the request's history."""
        if (space := self.history.room + int(self._start[pool_index])) > 0:
            text = np.append(ids, NO_TOKEN.value)[-space:]
            self._start[pool_index] = start = int(self._start[pool_index]) - len(text)
            self._write(pool_index, start, text)
            self.history.start[pool_index].fill_(start)

    def _write(self, pool_index: int, position: int, tokens: Ints) -> NDArray[np.int32]:
        """Returns what was written: ids that the target cannot embed are never drafted."""
        known = (tokens >= 0) & (tokens < self.shape.vocab)
        ids = np.where(known, tokens, NO_TOKEN.value).astype(np.int32)
        column = self.history.room + position
        _send(ids, self.history.table[pool_index, column : column + len(ids)])
        return ids


def _send(values: NDArray[Any], target: Tensor) -> None:
    """To the device, without waiting for it."""
    staged = torch.from_numpy(values)
    target.copy_(staged.pin_memory() if target.is_cuda else staged, non_blocking=True)
