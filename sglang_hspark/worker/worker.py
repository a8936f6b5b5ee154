"""SGLang's DSpark worker, with our decode step in place of its own.

The drafter still sees a window of gamma + 1 tokens. Everything else in SGLang sees the verify
width, the longest chain + 1, as `speculative_num_draft_tokens`.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import msgspec
import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.dspark_components import dspark_planner
from sglang.srt.speculative.dspark_components.dspark_draft import make_next_draft_input
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite

from hspark_kernels.pack import Places
from sglang_hspark.cost.curve import ANY_CURVE, CostCurve
from sglang_hspark.options import options_of
from sglang_hspark.policy.policy import Plan, Shape
from sglang_hspark.policy.tiers import tiers_up_to
from sglang_hspark.self_check import self_check
from sglang_hspark.worker import memory, policies, sources, timing
from sglang_hspark.worker.grammar import Grammars
from sglang_hspark.worker.graphs import StageGraphs
from sglang_hspark.worker.logprobs import Logprobs
from sglang_hspark.worker.penalties import Penalties
from sglang_hspark.worker.sampling import Mode, Settings
from sglang_hspark.worker.stages import Block, Stages
from sglang_hspark.worker.tier_runner import TierRunner, slots_for
from sglang_hspark.worker.verify import Verifier, verifying_backend

logger = logging.getLogger(__name__)

GATHERED_ROWS = 512
GRAPH_TIER_ROWS = 8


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
        if self._verify_epilogue is not None:  # DSpark's acceptance, at the end of each graph
            self.model_runner.capture_tail_hooks.remove(self._verify_epilogue.capture_hook)
        self.width: int = get_spec().speculative_num_draft_tokens
        self.verifier = Verifier(self.target_worker, self._kv_injector, self._tp_sync, self.width)
        self.graphs: StageGraphs | None = None
        # Under tensor parallelism, this buffer would be built for batch x width rows of logits,
        # outside the memory budget. Tiers that do not fit it are gathered by NCCL.
        for module in self.model_runner.model.modules():
            if (gatherer := getattr(module, "_logits_gatherer", None)) is not None:
                gatherer._max_tokens = min(gatherer._max_tokens, GATHERED_ROWS)

    def init_attention_backends(self) -> None:
        """The last stage of SGLang's set-up before it captures the target's graphs."""
        with _drafter_width():
            super().init_attention_backends()
        runner, device = self.model_runner, torch.device(self.device)
        dtype = memory.logits_dtype(runner.model, runner.dtype)
        shape = self._shape(dtype)
        self.policy = policies.build_policy(self.server_args, shape, ANY_CURVE, device)
        if device.type == "cuda":
            self_check(
                shape, dtype, device, [*map(verifying_backend, (runner, self.draft_model_runner))]
            )
        slots = slots_for(shape.row_cap, runner.max_running_requests, self.width)
        self.stages = Stages(self.policy, runner.req_to_token_pool.req_to_token, slots + shape.pool)
        self.tiers = tiers_up_to(shape.row_cap, GRAPH_TIER_ROWS)
        self.verifier.prepare_graphs(self.tiers.tolist(), self.stages.extents, dtype)
        # SGLang keeps one float32 buffer of logits for all graphs, of batch x width rows.
        rows = memory.shared_logits_rows(shape, dtype)
        runner.max_decode_logits_rows = self.draft_model_runner.max_decode_logits_rows = lambda: (
            rows
        )

    def _shape(self, logits_dtype: torch.dtype) -> Shape:
        runner, config = self.model_runner, self.model_runner.model_config
        free_gb = self._tp_sync.available_memory_gb(
            SpecTpSyncSite.DSPARK_MEM, self.device, self.gpu_id, group=self._draft_graph_group
        )
        row = memory.bytes_per_row(config, logits_dtype, self.draft_model.num_context_features)
        return Shape(
            pool=len(runner.req_to_token_pool.req_to_token),
            context=config.context_len,
            vocab=config.vocab_size,
            gamma=self.gamma,
            chain=self.width - 1,
            row_cap=memory.row_cap(
                int(free_gb * 2**30), row, runner.max_running_requests, self.width
            ),
        )

    def init_cuda_graphs(self) -> None:
        """The last stage of SGLang's set-up, so the first at which a step can be timed."""
        with _drafter_width():
            super().init_cuda_graphs()
        target = self.model_runner.decode_cuda_graph_runner
        if self.verifies_in_graphs and self._draft_sampler is not None:
            drafter = self.draft_model_runner.decode_cuda_graph_runner
            self.graphs = StageGraphs(self.stages, target, drafter, self._draft_sampler)
        self.draft_model_runner.init_decode_cuda_graph = self._recapture_drafter
        with torch.get_device_module(self.device).stream(self.model_runner.forward_stream):
            self._take_curve(options_of(self.server_args).cost_curve or timing.time_steps(self))
            self.policy.reset()
        logger.info(
            "HYBRID_SPARK: chains of up to %d tokens, %d rows a step at the most, %s, %s",
            self.policy.shape.chain,
            self.policy.shape.row_cap,
            "in graphs" if self.graphs else "without graphs",
            self.policy.curve,
        )

    def _recapture_drafter(self) -> None:
        """For a weight update that asks for it. Our graphs read the old ones' buffers, and to
        capture them again would disturb paused requests, so the stages then run eagerly."""
        runner, self.graphs = self.draft_model_runner, None
        with _drafter_width(), self._draft_context():
            type(runner).init_decode_cuda_graph(runner)

    @property
    def verifies_in_graphs(self) -> bool:
        return isinstance(self.model_runner.decode_cuda_graph_runner, TierRunner)

    def _take_curve(self, curve: CostCurve) -> None:
        if self.verifies_in_graphs:
            curve = msgspec.structs.replace(curve, tier_tokens=GRAPH_TIER_ROWS)
        self.policy.curve = curve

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
        result = self.step(plan, batch, grammar_barrier)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def step(
        self, plan: Plan, batch: ScheduleBatch, grammar_barrier: Callable[[], None] | None = None
    ) -> GenerationBatchResult:
        """Draft, select, verify, judge, commit. We read no device value on the host, unless a
        request has a grammar."""
        stages, size, info = self.stages, len(plan.rows), batch.sampling_info
        block, graphs = self._draft(batch)
        if graphs:
            selection = graphs.select(size)
        else:
            anchor = batch.spec_info.bonus_tokens
            places = Places(stages.table, batch.req_pool_indices, batch.seq_lens, anchor)
            selection = stages.select(places, block, plan.span, plan.tier)
        chains, slots = selection.proposal.chains, selection.proposal.slots

        adjusters: list[Callable[[torch.Tensor, Any], object]] = []
        if batch.has_grammar:
            adjusters.append(Grammars(batch, chains.tokens, slots.granted, grammar_barrier))
        verified = self.verifier.run(batch, stages.rows(self._rows_to_run(plan)), stages.extents)
        output = verified.logits_output
        if info.acc_additive_penalties is not None:
            adjusters.append(Penalties(batch, chains.tokens, self.policy.history, plan.span))
        if info.logit_bias is not None:
            adjusters.append(lambda logits, rows: logits.add_(info.logit_bias[rows.request]))
        logprobs = Logprobs(batch, slots.start, self.width) if batch.return_logprob else None

        sampling = Mode.of(info), Settings.of(info)
        if graphs and not adjusters and not logprobs:
            graphs.judge(plan.tier, *sampling)
        else:
            observer = logprobs.note if logprobs else None
            stages.judge(output.next_token_logits, *sampling, block.logits, adjusters, observer)
        self._tp_sync.sync(SpecTpSyncSite.DSPARK_ACCEPT_SAMPLE, stages.verdicts[: plan.tier])
        gains, seq_lens = graphs.commit(size) if graphs else stages.commit(selection)
        self.policy.report(plan, selection.proposal, gains)

        if logprobs:
            logprobs.attach(output)
        output.auxiliary_device_output = sources.StepSources(chains.graft.clone(), gains.length)
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=gains.tokens.flatten(),
            accept_lens=gains.length,
            cap_lens=slots.granted + 1,
            can_run_cuda_graph=verified.can_run_cuda_graph,
            next_draft_input=make_next_draft_input(
                bonus_tokens=gains.anchor, new_seq_lens=seq_lens
            ),
            speculative_num_draft_tokens=self.width,
            new_seq_lens=seq_lens,
        )

    def _draft(self, batch: ScheduleBatch) -> tuple[Block, StageGraphs | None]:
        """DSpark's block, and our graphs if it came from the drafter's, which ours read."""
        if batch.seq_lens.is_cuda:
            batch.seq_lens.record_stream(torch.cuda.current_stream())
        size, known = len(batch.reqs), batch.seq_lens_cpu
        window = dspark_planner.alloc_verify_window(
            batch=batch,
            bs=size,
            device=self.device,
            verify_num_draft_tokens=self.verify_num_draft_tokens,
            block_pos_offsets=self._block_pos_offsets,
            model_runner=self.model_runner,
            seq_lens_cpu=batch.spec_info.nxt_kv_lens_cpu if known is None else known,
        )
        with self._draft_context():
            draft = self._proposer.propose(
                batch=batch,
                draft_input=batch.spec_info,
                verify_window=window,
                bs=size,
                device=self.device,
                target_model=self.model_runner.model,
                sampling_info=batch.sampling_info,
            )
        own = draft.draft_block
        confidence = self._tp_sync.sync(SpecTpSyncSite.DSPARK_PLAN, draft.confidence)
        block = Block(own.draft_tokens, confidence, own.greedy_mask, own.corrected_logits)
        return block, self.graphs if draft.folded else None

    def _rows_to_run(self, plan: Plan) -> int:
        """Outside graphs, SGLang's own backends leave the tier's unused rows unwritten, and an
        MoE router or an FP8 scale would read them. There we wait for the count, as they do."""
        backend = verifying_backend(self.model_runner)
        if self.verifies_in_graphs or getattr(backend, "zeroes_unused_rows", False):
            return plan.tier
        return int(self.stages.extents.start[-1])
