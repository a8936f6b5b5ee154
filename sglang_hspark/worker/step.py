"""The decode step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_tp_sync import SpecTpSync, SpecTpSyncSite

from hspark_kernels.pack import BatchPositions
from sglang_hspark.drafters.interface import Draft, Drafter
from sglang_hspark.policy.policy import Plan, Policy
from sglang_hspark.stages.interface import Buffers, Stages
from sglang_hspark.target.interface import Target
from sglang_hspark.worker.features.batch import BatchFeatures
from sglang_hspark.worker.metrics.meter import Meter
from sglang_hspark.worker.metrics.report import StepReport

# Waits until the requests' grammars have taken in the last step's tokens.
GrammarBarrier = Callable[[], None] | None


@dataclass
class Decoder:
    drafter: Drafter
    target: Target
    policy: Policy
    stages: Stages
    buffers: Buffers
    ranks: SpecTpSync
    meter: Meter

    @property
    def device(self) -> torch.device:
        return self.buffers.table.device

    @property
    def runners(self) -> list[Any]:
        """SGLang's model runners: the target's, then the drafter's."""
        return [self.target.runner, *self.drafter.runners]

    @property
    def kv_pools(self) -> list[Any]:
        runners = self.runners if self.drafter.has_kv else self.runners[:1]
        return [runner.token_to_kv_pool for runner in runners]

    def _draft(self, batch: ScheduleBatch, plan: Plan) -> Draft:
        passes = round(plan.drafts * self.drafter.passes)
        if passes or self.drafter.free_tokens:
            return self.drafter.propose(batch, passes)
        return self.buffers.empty_draft(len(batch.reqs))

    def step(
        self, plan: Plan, batch: ScheduleBatch, grammar_barrier: GrammarBarrier = None
    ) -> GenerationBatchResult:
        """Draft, select, verify, sample, commit. No device value is read on the host, unless a
        request has a grammar or a custom logit processor."""
        buffers, anchors = self.buffers, batch.spec_info.bonus_tokens
        positions = BatchPositions(buffers.table, batch.req_pool_indices, batch.seq_lens, anchors)
        draft = self._draft(batch, plan)
        selection = self.stages.select(positions, draft, plan.span, plan.tier)
        proposal, rows = selection.proposal, buffers.rows(plan.tier)

        features = BatchFeatures(batch, positions, proposal, grammar_barrier)
        verified = self.target.verify(batch, rows, buffers.query_offsets, plan.width)
        output = verified.logits_output
        logits, sampler = output.next_token_logits, self.target.runner.sampler

        sampling = features.sampling(sampler, draft, logits, rows, self.policy.history, plan.span)
        self.stages.sample(logits, sampling)
        self.ranks.sync(SpecTpSyncSite.DSPARK_ACCEPT_SAMPLE, buffers.target_tokens[: plan.tier])
        acceptance, seq_lens = self.stages.commit(selection)
        self.target.commit(batch, acceptance.length)
        self.drafter.commit(positions, acceptance.length, len(logits))

        self.policy.report(plan, proposal, acceptance)
        features.attach(output, acceptance)
        output.auxiliary_device_output = StepReport.of(plan, proposal, acceptance, self.meter)
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=acceptance.tokens.flatten(),
            accept_lens=acceptance.length,
            cap_lens=proposal.grants.granted + 1,
            can_run_cuda_graph=verified.can_run_cuda_graph,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=acceptance.bonus_token, new_seq_lens=seq_lens
            ),
            speculative_num_draft_tokens=self.target.width,
            new_seq_lens=seq_lens,
            routed_experts_output=verified.routed_experts_output,
            indexer_topk_output=verified.indexer_topk_output,
        )
