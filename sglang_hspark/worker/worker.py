"""SGLang's DSpark worker, with our decode step in place of its own.

The drafter still sees a window of gamma + 1 tokens. Everything else in SGLang sees the verify
width, the longest chain + 1, as `speculative_num_draft_tokens`.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.dspark_components import dspark_planner
from sglang.srt.speculative.dspark_components.dspark_draft import make_next_draft_input
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite

from sglang_hspark.options import options_of
from sglang_hspark.policy.policy import Plan, Policy, Shape
from sglang_hspark.policy.tiers import MOST_ROWS
from sglang_hspark.worker import policies, sources, timing
from sglang_hspark.worker.logprobs import attach_logprobs
from sglang_hspark.worker.sampling import verdicts_for
from sglang_hspark.worker.verify import Verifier

logger = logging.getLogger(__name__)

GATHERED_ROWS = 512
BYTES_PER_LOGIT = 32  # sampling holds up to eight float32 tensors of [tier, vocab] at once


def _drafter_width() -> AbstractContextManager[Any]:
    spec = get_spec()
    return spec.override(speculative_num_draft_tokens=spec.speculative_dspark_block_size + 1)


@contextmanager
def _ragged_mode() -> Iterator[None]:
    """DSpark loads its confidence head only in ragged mode. Its planner, which we do not use,
    then warns that it has no cost table."""
    dspark_planner.logger.disabled = True
    try:
        with envs.SGLANG_RAGGED_VERIFY_MODE.override("compact"):
            yield
    finally:
        dspark_planner.logger.disabled = False


class HybridSparkWorker(DSparkWorkerV2):
    def __init__(self, server_args: Any, *args: Any, **kwargs: Any) -> None:
        greedily = policies.drafts_greedily(options_of(server_args))
        drafting = envs.SGLANG_DSPARK_USE_GREEDY_DRAFT.override(greedily)
        with _drafter_width(), _ragged_mode(), drafting:
            super().__init__(server_args, *args, **kwargs)
        self.width: int = get_spec().speculative_num_draft_tokens
        self.verifier = Verifier(self.target_worker, self._kv_injector, self._tp_sync, self.width)
        # Under tensor parallelism, this buffer would be built for batch x width rows of logits,
        # outside the memory budget. Tiers that do not fit it are gathered by NCCL.
        for module in self.model_runner.model.modules():
            if (gatherer := getattr(module, "_logits_gatherer", None)) is not None:
                gatherer._max_tokens = min(gatherer._max_tokens, GATHERED_ROWS)

    def init_attention_backends(self) -> None:
        with _drafter_width():
            super().init_attention_backends()

    def init_cuda_graphs(self) -> None:
        """The last stage of SGLang's set-up, so the first at which a step can be timed."""
        with _drafter_width():
            super().init_cuda_graphs()
        with torch.get_device_module(self.device).stream(self.model_runner.forward_stream):
            shape = self._shape()
            curve = options_of(self.server_args).cost_curve or timing.time_steps(self, shape)
            self.policy = policies.build_policy(
                self.server_args, shape, curve, torch.device(self.device)
            )
        logger.info(
            "HYBRID_SPARK: chains of up to %d tokens, %d rows a step at the most, %s",
            shape.chain,
            shape.row_cap,
            curve,
        )

    def _shape(self) -> Shape:
        config = self.model_runner.model_config
        free_gb = self._tp_sync.available_memory_gb(
            SpecTpSyncSite.DSPARK_MEM, self.device, self.gpu_id, group=self._draft_graph_group
        )
        affordable = int(free_gb * 2**30) // (BYTES_PER_LOGIT * config.vocab_size)
        return Shape(
            pool=len(self.model_runner.req_to_token_pool.req_to_token),
            context=config.context_len,
            vocab=config.vocab_size,
            gamma=self.gamma,
            chain=self.width - 1,
            row_cap=max(min(affordable, MOST_ROWS), self.width),
        )

    def get_confidence_budget_prepare(self) -> None:
        """The scheduler has no budget to prepare: the policy plans inside the step."""

    def _forward_prefill(self, batch: ScheduleBatch, *args: Any) -> GenerationBatchResult:
        """Every way into a pool row leads through here: new, cached, chunked or retracted."""
        result = super()._forward_prefill(batch, *args)
        for req, anchor in zip(batch.reqs, result.next_token_ids, strict=True):
            if req is not batch.chunked_req:
                policies.admit(self.policy, req, anchor)
                sources.note_prefill(req)
        return result

    def _forward_decode(
        self,
        batch: ScheduleBatch,
        on_publish: Callable[[torch.Tensor], None] | None,
        grammar_barrier: Callable[[], None] | None = None,
    ) -> GenerationBatchResult:
        plan = self.policy.plan([req.kv.req_pool_idx for req in batch.reqs])
        result = self.step(self.policy, plan, batch, grammar_barrier)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def step(
        self,
        policy: Policy,
        plan: Plan,
        batch: ScheduleBatch,
        grammar_barrier: Callable[[], None] | None = None,
    ) -> GenerationBatchResult:
        """Draft, propose, verify, accept. We read no device value on the host, unless a request
        has a grammar."""
        if batch.seq_lens.is_cuda:
            batch.seq_lens.record_stream(torch.cuda.current_stream())
        window = self.verifier.window(batch)
        with self._draft_context():
            draft = self._proposer.propose(
                batch=batch,
                draft_input=batch.spec_info,
                verify_window=window,
                bs=len(plan.rows),
                device=self.device,
                target_model=self.model_runner.model,
                sampling_info=batch.sampling_info,
            )
        block = draft.draft_block
        confidence = self._tp_sync.sync(SpecTpSyncSite.DSPARK_PLAN, draft.confidence)
        greedy = block.greedy_mask | block.greedy_draft
        proposal = policy.propose(
            batch.req_pool_indices, block.draft_tokens, confidence, greedy, plan.span
        )

        verified = self.verifier.run(batch, window, draft, proposal, plan.tier, grammar_barrier)
        verdicts = verdicts_for(batch, verified, block, proposal, policy.history)
        self._tp_sync.sync(SpecTpSyncSite.DSPARK_ACCEPT_SAMPLE, verdicts)
        gains = policy.commit(proposal, verdicts)
        policy.report(plan, proposal, gains)

        if batch.return_logprob:
            attach_logprobs(batch, verified, proposal, gains)
        verified.output.auxiliary_device_output = sources.StepSources(
            proposal.chains.graft, gains.length
        )
        seq_lens = batch.seq_lens + gains.length
        return GenerationBatchResult(
            logits_output=verified.output,
            next_token_ids=gains.tokens.flatten(),
            accept_lens=gains.length,
            cap_lens=verified.lengths,
            can_run_cuda_graph=False,
            next_draft_input=make_next_draft_input(
                bonus_tokens=gains.anchor, new_seq_lens=seq_lens
            ),
            speculative_num_draft_tokens=self.width,
            new_seq_lens=seq_lens,
        )
