"""Runs the server's own Policy on traces, and charges its steps to a cost curve.

The trace stands in for both models. Its output is shown to the policy only as target tokens, so the
policy learns a token, and where the output ends, no sooner than it would in a server.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from hspark_kernels.learn import tested_torch
from hspark_kernels.lookup import Candidates
from hspark_kernels.model import AGREED, COPY, KIND_SHIFT
from hspark_kernels.price import Prices
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.config import PolicyConfig
from sglang_hspark.policy.policy import Plan, Policy, Proposal, Shape, empty_block
from sglang_hspark.policy.tiers import MOST_ROWS, even_row_cap, even_widths, tiers_up_to
from sglang_hspark.replay.files import VOCAB, Trace
from sglang_hspark.replay.reliability import Reliability

ROUNDS = 4  # the queue holds at least so many batches
ENDED = -2  # the target token past a trace's end; no draft equals it


class Oracle(Policy):
    """Our candidates, knowing what will be accepted. It pays for no row that it does not use."""

    futures: Tensor  # [batch, chain]; `steps` shows it these before it proposes

    def plan(self, pool_indices: Sequence[int], tier: int | None = None) -> Plan:
        return super().plan(pool_indices, max(self.shape.row_cap, len(pool_indices)))

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        right = (candidates.tokens == self.futures[:, None]).float()
        return Prices(right.cumprod(-1), torch.zeros_like(right, dtype=torch.int32))


class Step(NamedTuple):
    plan: Plan
    proposal: Proposal
    acceptance: AcceptResult
    emitted: int  # with the first tokens of the requests admitted before it
    ms: float  # with their prefill
    places: list[int]  # of its requests, in the queue


@dataclass
class Totals:
    tokens: int = 0
    request_steps: int = 0
    ms: float = 0.0
    drafted_steps: float = 0  # a step counts by the share of the passes that it ran
    gaps: list[tuple[float, list[int]]] = field(default_factory=list)  # each step's ms and places
    copies: Reliability = field(default_factory=Reliability)

    def add(self, step: Step) -> None:
        self.tokens += step.emitted
        self.request_steps += len(step.plan.pool_indices)
        self.ms += step.ms
        self.drafted_steps += step.plan.drafts
        self.gaps.append((step.ms, step.places))
        _, chains, grants = step.proposal
        tested, chance, right = tested_torch(chains, grants.granted, step.acceptance)
        kind = chains.profile >> KIND_SHIFT.value
        copied = (tested & ((kind & COPY.value > 0) | (kind == AGREED.value))).numpy()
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


def evenly(shape: Shape, config: PolicyConfig) -> Shape:
    """With the widths that a server would take for even verification."""
    widths = even_widths(shape.gamma, shape.chain, config)
    row_cap = even_row_cap(shape.row_cap, shape.pool, widths)
    return shape._replace(chain=widths[-1] - 1, row_cap=row_cap, widths=widths)


def steps(policy: Policy, queue: Sequence[Trace], curve: CostCurve | None = None) -> Iterator[Step]:
    """Serves the `queue` in order, with as many requests at once as the policy's pool holds. Steps
    are charged to `curve`, by default the one that the policy plans by."""
    shape, curve, waiting = policy.shape, curve or policy.curve, deque(queue)
    running: dict[int, Trace] = {}
    done = np.zeros(shape.pool, np.int64)  # output tokens so far
    prompt, total, place = np.zeros((3, shape.pool), np.int64)
    outputs = np.zeros((shape.pool, shape.context), np.int64)
    offset = np.arange(shape.chain + 1)
    while True:
        admitted = []
        for pool_index in range(shape.pool):
            while pool_index not in running and waiting:
                admitted.append(trace := waiting.popleft())
                if len(trace.output_ids) > 1:
                    anchor = torch.tensor(trace.output_ids[0])
                    policy.admit(pool_index, trace.prompt_ids, anchor, shape.context)
                    running[pool_index], done[pool_index], place[pool_index] = (
                        trace,
                        1,
                        len(queue) - len(waiting) - 1,
                    )
                    prompt[pool_index], total[pool_index] = (
                        len(trace.prompt_ids),
                        len(trace.output_ids),
                    )
                    (
                        outputs[pool_index, : total[pool_index]],
                        outputs[pool_index, total[pool_index] :],
                    ) = trace.output_ids, ENDED
        if not running:
            return

        plan = policy.plan(list(running))
        pool_indices, drafted = (
            plan.pool_indices,
            list(zip(running.values(), done[plan.pool_indices].tolist(), strict=True)),
        )
        block, confidence = empty_block(len(pool_indices), shape.gamma, torch.device("cpu"))
        if some := curve.drafted_tokens(plan.drafts, shape.gamma):
            block[:, :some] = torch.tensor([trace.draft_ids[at][:some] for trace, at in drafted])
            confidence[:, :some] = torch.tensor(
                [trace.draft_confidence[at][:some] for trace, at in drafted]
            )
        futures = outputs[pool_indices[:, None], done[pool_indices, None] + offset]
        if isinstance(policy, Oracle):
            policy.futures = torch.from_numpy(futures[:, :-1])
        greedy = torch.ones(len(pool_indices), dtype=torch.bool)
        proposal = policy.propose(
            torch.from_numpy(pool_indices), block, confidence, greedy, plan.span
        )
        granted = proposal.grants.granted.numpy()
        target_tokens = futures[offset < plan.rows(granted)[:, None]]
        acceptance = policy.commit(proposal, torch.from_numpy(target_tokens))
        policy.report(plan, proposal, acceptance)

        load = plan.load_with(curve, (prompt + done)[pool_indices], granted)
        if isinstance(policy, Oracle):
            tiers = tiers_up_to(plan.tier, curve.tier_tokens)
            load = load._replace(tier=tiers[tiers.searchsorted(len(target_tokens))])
        ms = curve.charged_ms(load._replace(after_prefill=bool(admitted)), plan.rows(granted))
        accept_lengths = np.minimum(acceptance.length.numpy(), (total - done)[pool_indices])
        done[pool_indices] += accept_lengths
        for pool_index in pool_indices[done[pool_indices] == total[pool_indices]].tolist():
            del running[pool_index]
        # Requests of one token never run, so those that end the queue count with the last step.
        while waiting and len(waiting[0].output_ids) == 1:
            admitted.append(waiting.popleft())
        if admitted:
            cached, new = zip(
                *((own.cached_tokens, own.new_tokens) for own in admitted), strict=True
            )
            ms += curve.prefill_ms(curve.prefill_of(cached, new))
        emitted = len(admitted) + int(accept_lengths.sum())
        yield Step(plan, proposal, acceptance, emitted, ms, place[pool_indices].tolist())
