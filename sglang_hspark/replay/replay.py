"""Runs the server's own Policy on traces, and charges its steps to a cost curve.

The trace stands in for both models. Its output is shown to the policy only as verdicts, so the
policy learns a token, and where the output ends, no sooner than it would in a server.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hspark_kernels.accept import Gains
from hspark_kernels.learn import judged_torch
from hspark_kernels.lookup import Candidates
from hspark_kernels.model import AGREED, COPY, KIND_SHIFT
from hspark_kernels.price import Prices
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.policy import Plan, Policy, Proposal, Shape
from sglang_hspark.policy.tiers import MOST_ROWS, tiers_up_to
from sglang_hspark.replay.files import VOCAB, Trace
from sglang_hspark.replay.reliability import Reliability

ROUNDS = 4  # the queue holds at least so many batches
ENDED = -2  # the verdict past a trace's end; no draft equals it


class Oracle(Policy):
    """Our candidates, knowing what will be accepted. It pays for no row that it does not use."""

    futures: Tensor  # [batch, chain]; `steps` shows it these before it proposes

    def plan(self, rows: Sequence[int], tier: int | None = None) -> Plan:
        return super().plan(rows, max(self.shape.row_cap, len(rows)))

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        right = (candidates.tokens == self.futures[:, None]).float()
        return Prices(right.cumprod(-1), torch.zeros_like(right, dtype=torch.int32))


class Step(NamedTuple):
    plan: Plan
    proposal: Proposal
    gains: Gains
    emitted: int  # with the first tokens of the requests admitted before it
    ms: float  # with their prefill
    places: list[int]  # of its requests, in the queue


@dataclass
class Totals:
    tokens: int = 0
    request_steps: int = 0
    ms: float = 0.0
    drafted_steps: int = 0
    gaps: list[tuple[float, list[int]]] = field(default_factory=list)  # each step's ms and places
    copies: Reliability = field(default_factory=Reliability)

    def add(self, step: Step) -> None:
        self.tokens += step.emitted
        self.request_steps += len(step.plan.rows)
        self.ms += step.ms
        self.drafted_steps += step.plan.drafts
        self.gaps.append((step.ms, step.places))
        _, chains, slots = step.proposal
        judged, chance, right = judged_torch(chains, slots.granted, step.gains)
        kind = chains.profile >> KIND_SHIFT.value
        copied = (judged & ((kind & COPY.value > 0) | (kind == AGREED.value))).numpy()
        self.copies.add(chance.numpy()[copied], right.numpy()[copied])

    @property
    def tokens_per_second(self) -> float:
        return 1e3 * self.tokens / self.ms

    @property
    def accept_length(self) -> float:
        return self.tokens / self.request_steps

    def p99_gap_ms(self, kind: int = 0, kinds: int = 1) -> float | None:
        """The time between two steps of a request, among the requests of one of the queue's
        `kinds`, which take turns in it. None if none of them ran a step."""
        gaps = [ms for ms, places in self.gaps for place in places if place % kinds == kind]
        return float(np.percentile(gaps, 99)) if gaps else None


def mixed(files: Sequence[Sequence[Trace]]) -> list[Trace]:
    """A request of each in turn. The shorter ones start again until the longest ends."""
    return [traces[at % len(traces)] for at in range(max(map(len, files))) for traces in files]


def queue_of(traces: Sequence[Trace], batch: int) -> list[Trace]:
    return list(traces) * -(-ROUNDS * batch // len(traces))


def shape_for(traces: Sequence[Trace], batch: int, chain: int) -> Shape:
    """The context leaves room for a chain past every trace, so it gives no ending away."""
    gamma = traces[0].gamma
    chain = max(chain, gamma, 2)
    longest = max(len(trace.prompt_ids) + len(trace.output_ids) for trace in traces)
    return Shape(batch, longest + chain + 1, VOCAB, gamma, chain, MOST_ROWS)


def steps(policy: Policy, queue: Sequence[Trace], curve: CostCurve | None = None) -> Iterator[Step]:
    """Serves the `queue` in order, with as many requests at once as the policy has rows. Steps
    are charged to `curve`, by default the one that the policy plans by."""
    shape, curve, waiting = policy.shape, curve or policy.curve, deque(queue)
    running: dict[int, Trace] = {}
    done = np.zeros(shape.pool, np.int64)  # output tokens so far
    prompt, total, place = np.zeros((3, shape.pool), np.int64)
    outputs = np.zeros((shape.pool, shape.context), np.int64)
    offset = np.arange(shape.chain + 1)
    while True:
        admitted = []
        for row in range(shape.pool):
            while row not in running and waiting:
                admitted.append(trace := waiting.popleft())
                if len(trace.output_ids) > 1:
                    anchor = torch.tensor(trace.output_ids[0])
                    policy.admit(row, trace.prompt_ids, anchor, shape.context)
                    running[row], done[row], place[row] = trace, 1, len(queue) - len(waiting) - 1
                    prompt[row], total[row] = len(trace.prompt_ids), len(trace.output_ids)
                    outputs[row, : total[row]], outputs[row, total[row] :] = trace.output_ids, ENDED
        if not running:
            return

        plan = policy.plan(list(running))
        rows, drafted = (
            plan.rows,
            list(zip(running.values(), done[plan.rows].tolist(), strict=True)),
        )
        if plan.drafts:
            block = torch.tensor([trace.draft_ids[at] for trace, at in drafted])
            confidence = torch.tensor([trace.draft_confidence[at] for trace, at in drafted])
        else:
            block, confidence = policy.empty_block(len(rows))
        futures = outputs[rows[:, None], done[rows, None] + offset]
        if isinstance(policy, Oracle):
            policy.futures = torch.from_numpy(futures[:, :-1])
        greedy = torch.ones(len(rows), dtype=torch.bool)
        proposal = policy.propose(torch.from_numpy(rows), block, confidence, greedy, plan.span)
        verdicts = futures[offset <= proposal.slots.granted.numpy()[:, None]]
        gains = policy.commit(proposal, torch.from_numpy(verdicts))
        policy.report(plan, proposal, gains)

        granted = proposal.slots.granted.numpy()
        load = plan.load_with(curve, (prompt + done)[rows], granted)
        if isinstance(policy, Oracle):
            tiers = tiers_up_to(plan.tier, curve.tier_tokens)
            load = load._replace(tier=tiers[tiers.searchsorted(len(verdicts))])
        ms = curve.charged_ms(load._replace(after_prefill=bool(admitted)), granted + 1)
        gained = np.minimum(gains.length.numpy(), (total - done)[rows])
        done[rows] += gained
        for row in rows[done[rows] == total[rows]].tolist():
            del running[row]
        # Requests of one token never run, so those that end the queue count with the last step.
        while waiting and len(waiting[0].output_ids) == 1:
            admitted.append(waiting.popleft())
        if admitted:
            cached, new = zip(
                *((own.cached_tokens, own.new_tokens) for own in admitted), strict=True
            )
            ms += curve.prefill_ms(curve.prefill_of(cached, new))
        emitted = len(admitted) + int(gained.sum())
        yield Step(plan, proposal, gains, emitted, ms, place[rows].tolist())
