"""The stages, as plain calls. `graphs` captures these very methods."""

import torch
from torch import Tensor

from hspark_kernels.pack import BatchPositions, pack
from sglang_hspark.drafters.interface import Draft
from sglang_hspark.policy.policy import Policy
from sglang_hspark.stages.interface import Buffers, Outcome, Sampling, Selection, Stages
from sglang_hspark.stages.sampling import Mode, sample_rows

ROWS_AT_ONCE = 256  # where sampling needs float32 copies of the logits


class EagerStages(Stages):
    def __init__(self, policy: Policy, buffers: Buffers) -> None:
        self.policy, self.buffers = policy, buffers

    def select(self, positions: BatchPositions, draft: Draft, span: int, tier: int) -> Selection:
        buffers, may_sample = self.buffers, draft.logits is not None
        greedy = draft.greedy if may_sample else buffers.empty_draft(len(draft.greedy)).greedy
        # A copy, since the target's pass may take over the buffer that these lie in.
        pool_indices, before = torch.stack([positions.pool_indices, positions.before])
        proposal = self.policy.propose(pool_indices, draft.tokens, draft.confidence, greedy, span)
        _, chains, grants = proposal
        sampled = chains.graft if may_sample else torch.zeros_like(chains.graft)
        out = buffers.rows(tier), buffers.query_offsets
        pack(*out, positions, chains.tokens, sampled, grants, self.policy.width)
        return Selection(proposal, before)

    def sample(self, logits: Tensor, sampling: Sampling) -> None:
        mode, params, draft_logits, adjusters, observer, seeded = sampling
        filters = mode in (Mode.TOP_K_P, Mode.MIN_P)
        whole = sampling.is_plain and logits.is_cuda and not filters
        at_once = len(logits) if whole else ROWS_AT_ONCE
        for first in range(0, len(logits), at_once):
            some = logits[first : first + at_once]
            some = some if sampling.is_plain else some.float()
            rows = self.buffers.rows(first + len(some), first)
            for adjust in adjusters:
                adjust(some, rows)
            if seeded is None:
                tokens = sample_rows(some, rows, mode, params, draft_logits)
            else:
                tokens = seeded(some, rows)
            self.buffers.target_tokens[first : first + len(some)] = tokens
            if observer is not None:
                observer(some, rows, tokens)

    def commit(self, selection: Selection) -> Outcome:
        acceptance = self.policy.commit(selection.proposal, self.buffers.target_tokens)
        return Outcome(acceptance, selection.before + acceptance.length)
