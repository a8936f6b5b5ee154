"""The worker that SGLang's scheduler drives: its set-up, and the decode step."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.dspark_components.dspark_draft import make_next_draft_input
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

from hspark_kernels.pack import Places
from sglang_hspark.cost.curve import ANY_CURVE
from sglang_hspark.policy.policy import Plan, Proposal, Shape
from sglang_hspark.policy.tiers import tiers_up_to
from sglang_hspark.self_check.start_up import SelfCheck
from sglang_hspark.worker import memory, policies, reserve, timing
from sglang_hspark.worker.drafter import DraftingWorker, Publish
from sglang_hspark.worker.extras import Extras
from sglang_hspark.worker.graphs import StageGraphs
from sglang_hspark.worker.meter import Meter
from sglang_hspark.worker.report import StepReport, note_prefill
from sglang_hspark.worker.sampling import Mode, Settings
from sglang_hspark.worker.stages import Block, Stages
from sglang_hspark.worker.tier_runner import TierRunner, slots_for
from sglang_hspark.worker.verify import Verifier, verifying_backend

logger = logging.getLogger(__name__)

GATHERED_ROWS = 512


class HybridSparkWorker(DraftingWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.width: int = get_spec().speculative_num_draft_tokens
        self.verifier = Verifier(self.target_worker, self._kv_injector, self.width)
        self.meter = Meter()
        self.graphs: StageGraphs | None = None
        # Under tensor parallelism, this buffer would be built for batch x width rows of logits,
        # outside the memory budget. Tiers that do not fit it are gathered by NCCL.
        for module in self.model_runner.model.modules():
            if (gatherer := getattr(module, "_logits_gatherer", None)) is not None:
                gatherer._max_tokens = min(gatherer._max_tokens, GATHERED_ROWS)

    def init_attention_backends(self) -> None:
        """The last stage of SGLang's set-up before it captures the target's graphs."""
        super().init_attention_backends()
        runner, device = self.model_runner, torch.device(self.device)
        dtype = memory.logits_dtype(runner.model, runner.dtype)
        shape = self._shape(dtype)
        self.policy = policies.build_policy(self.server_args, shape, ANY_CURVE, device)
        slots = slots_for(shape.row_cap, runner.max_running_requests, self.width)
        self.stages = Stages(self.policy, runner.req_to_token_pool.req_to_token, slots + shape.pool)
        self.tiers = tiers_up_to(shape.row_cap, timing.GRAPH_TIER_ROWS)
        self.self_check = SelfCheck(self, dtype)
        self.verifier.prepare_graphs(self.tiers.tolist(), self.stages.extents, dtype)
        # SGLang keeps one float32 buffer of logits for all graphs, of batch x width rows.
        rows = memory.shared_logits_rows(shape, dtype)
        for each in self.runners:
            each.max_decode_logits_rows = lambda: rows

    def _shape(self, logits_dtype: torch.dtype) -> Shape:
        runner, config = self.model_runner, self.model_runner.model_config
        free_gb = self._tp_sync.available_memory_gb(
            SpecTpSyncSite.DSPARK_MEM, self.device, self.gpu_id, group=self._draft_graph_group
        )
        shape = Shape(
            pool=len(runner.req_to_token_pool.req_to_token),
            context=config.context_len,
            vocab=config.vocab_size,
            gamma=self.gamma,
            chain=self.width - 1,
            row_cap=0,
            drafter=self._hosts_draft,
        )
        free = int(free_gb * 2**30) - shape.history_bytes  # the policy is still to be built
        tapped = self.draft_model.num_context_features if self._hosts_draft else 0
        row = memory.bytes_per_row(config, logits_dtype, tapped)
        cap = memory.row_cap(free, row, runner.max_running_requests, self.width)
        for capturer in filter(
            None, (get_global_experts_capturer(), get_global_indexer_capturer())
        ):
            cap = min(cap, len(capturer.device_cache.buffer))
        return shape._replace(row_cap=cap)

    def init_cuda_graphs(self) -> None:
        """The last stage of SGLang's set-up, so the first at which a step can be timed."""
        super().init_cuda_graphs()
        if self.verifies_in_graphs:
            drafter = self.runners[-1].decode_cuda_graph_runner if self._draft_sampler else None
            target = self.model_runner.decode_cuda_graph_runner
            self.graphs = StageGraphs(self.stages, target, drafter, self._draft_sampler)
        if self._hosts_draft:
            self.draft_model_runner.init_decode_cuda_graph = self.recapture_drafter
        with torch.get_device_module(self.device).stream(self.model_runner.forward_stream):
            self.costs = timing.StepCosts(self)
            self.policy.reset()
        logger.info(
            "HYBRID_SPARK: %s, chains of up to %d tokens, %d rows a step at the most, %s, %s",
            "DSpark and the lookup" if self._hosts_draft else "no drafter, so the lookup alone",
            self.policy.shape.chain,
            self.policy.shape.row_cap,
            "in graphs" if self.graphs else "without graphs",
            self.policy.curve,
        )

    def recapture_drafter(self) -> None:
        """For a weight update that asks for it. Our graphs read the old ones' buffers, and to
        capture them again would disturb paused requests, so the stages then run eagerly."""
        self.graphs = None
        super().recapture_drafter()

    @property
    def verifies_in_graphs(self) -> bool:
        return isinstance(self.model_runner.decode_cuda_graph_runner, TierRunner)

    def block_accept_estimate_log_suffix(self) -> str:
        """SGLang puts it in the decode log line."""
        return self.meter.log_line()

    def forward_batch_generation(
        self,
        batch: ScheduleBatch,
        on_publish: Publish = None,
        grammar_barrier: Callable[[], None] | None = None,
        **_: Any,
    ) -> GenerationBatchResult:
        if batch.forward_mode.is_extend():
            return self._admit(batch, on_publish)
        return self._forward_decode(batch, on_publish, grammar_barrier)

    def _admit(self, batch: ScheduleBatch, on_publish: Publish) -> GenerationBatchResult:
        """Every way into a pool row leads through here: new, cached, chunked or retracted."""
        if self.verifier.catch_up() or batch.after_idle_gap:
            self.costs.stopwatch.restart()
        result = self.prefill(batch, on_publish)
        for req, anchor in zip(batch.reqs, result.next_token_ids, strict=True):
            if req is not batch.chunked_req:
                policies.admit(self.policy, req, anchor)
                note_prefill(req)
        self.costs.after_prefill(batch.prefix_lens, batch.extend_lens)
        return result

    def _forward_decode(
        self, batch: ScheduleBatch, on_publish: Publish, grammar_barrier: Callable[[], None] | None
    ) -> GenerationBatchResult:
        if batch.after_idle_gap:
            self.costs.stopwatch.interrupt()
        rows = [req.kv.req_pool_idx for req in batch.reqs]
        self.policy.narrow(rows, reserve.take_widths(batch.reqs))
        plan = self.policy.plan(rows)
        result = self.step(plan, batch, grammar_barrier)
        self.costs.after_step()
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def step(
        self,
        plan: Plan,
        batch: ScheduleBatch,
        grammar_barrier: Callable[[], None] | None = None,
        dictate: Callable[[Places, Proposal], None] | None = None,
    ) -> GenerationBatchResult:
        """Draft, select, verify, judge, commit. We read no device value on the host, unless a
        request has a grammar or a custom logit processor. The self-check may `dictate` the
        chains, in place of those that were selected."""
        stages, size, info = self.stages, len(plan.rows), batch.sampling_info
        if batch.seq_lens.is_cuda:
            batch.seq_lens.record_stream(torch.cuda.current_stream())
        if not plan.bare and self.verifier.catch_up():
            self.costs.stopwatch.interrupt()
        block, graphs = self._block(plan, batch)
        anchor = batch.spec_info.bonus_tokens
        places = Places(stages.table, batch.req_pool_indices, batch.seq_lens, anchor)
        if graphs:
            selection = graphs.select(places, plan.drafts)
        else:
            selection = stages.select(places, block, plan.span, plan.tier)
        if dictate is not None:
            dictate(places, selection.proposal)

        extras = Extras(batch, places, selection.proposal, grammar_barrier)
        rows = stages.rows(self._rows_to_run(plan))
        verified = self.verifier.run(batch, rows, stages.extents, teach_later=plan.bare)
        output = verified.logits_output

        sampling = Mode.of(info), Settings.of(info)
        options = extras.judging(self.model_runner, self.policy.history, plan.span, output, rows)
        if graphs and not any(options):
            graphs.judge(plan.tier, *sampling)
        else:
            stages.judge(output.next_token_logits, *sampling, block.logits, *options)
        self._tp_sync.sync(SpecTpSyncSite.DSPARK_ACCEPT_SAMPLE, stages.verdicts[: plan.tier])
        gains, seq_lens = graphs.commit(size, plan.drafts) if graphs else stages.commit(selection)
        self.policy.report(plan, selection.proposal, gains)

        extras.attach(output, gains)
        output.auxiliary_device_output = StepReport.of(plan, selection.proposal, gains, self.meter)
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=gains.tokens.flatten(),
            accept_lens=gains.length,
            cap_lens=selection.proposal.slots.granted + 1,
            can_run_cuda_graph=verified.can_run_cuda_graph,
            next_draft_input=make_next_draft_input(
                bonus_tokens=gains.anchor, new_seq_lens=seq_lens
            ),
            speculative_num_draft_tokens=self.width,
            new_seq_lens=seq_lens,
            routed_experts_output=verified.routed_experts_output,
            indexer_topk_output=verified.indexer_topk_output,
        )

    def _block(self, plan: Plan, batch: ScheduleBatch) -> tuple[Block, StageGraphs | None]:
        """The step's block, and our graphs if they can read it."""
        size, graphs = len(plan.rows), self.graphs
        if not plan.drafts:
            return self.stages.no_block(size), graphs if graphs and graphs.holds(size) else None
        block, in_graph = self.draft(batch)
        return block, graphs if in_graph else None

    def _rows_to_run(self, plan: Plan) -> int:
        """Outside graphs, SGLang's own backends leave the tier's unused rows unwritten, and an
        MoE router or an FP8 scale would read them. There we wait for the count, as they do."""
        backend = verifying_backend(self.model_runner)
        if self.verifies_in_graphs or getattr(backend, "zeroes_unused_rows", False):
            return plan.tier
        return int(self.stages.extents.start[-1])
