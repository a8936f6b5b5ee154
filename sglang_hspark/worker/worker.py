"""The worker that SGLang's scheduler drives. It builds the Decoder's parts, each at the stage of
SGLang's start-up that allows it, and hands every batch to them."""

import logging
from importlib import import_module
from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_tp_sync import SpecTpSync, SpecTpSyncSite

from sglang_hspark.attention.layout import graph_batch_size
from sglang_hspark.drafters.interface import Drafter, Launch, Publish
from sglang_hspark.kinds import KINDS, label_of
from sglang_hspark.options import options_of
from sglang_hspark.policy.policy import Shape
from sglang_hspark.policy.tiers import GRAPH_TIER_ROWS, even_row_cap, tiers_up_to
from sglang_hspark.stages.eager import EagerStages
from sglang_hspark.stages.graphs import GraphStages
from sglang_hspark.stages.interface import Buffers
from sglang_hspark.target import memory
from sglang_hspark.target.deepseek_v4 import DeepSeekV4Target
from sglang_hspark.target.even import EvenTarget
from sglang_hspark.target.interface import Target
from sglang_hspark.target.packed import PackedTarget
from sglang_hspark.worker import arrivals, policies, reserve
from sglang_hspark.worker.costs.timing import StepCosts
from sglang_hspark.worker.metrics.meter import Meter
from sglang_hspark.worker.metrics.report import note_undrafted
from sglang_hspark.worker.self_check.start_up import SelfCheck
from sglang_hspark.worker.step import Decoder, GrammarBarrier
from sglang_hspark.worker.unadapted import unadapted

logger = logging.getLogger(__name__)


class HybridSparkWorker(BaseSpecWorker):
    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self.options, self.gpu_id = options_of(server_args), gpu_id
        self.ranks = SpecTpSync(get_dp_tp_group())
        greedy = policies.drafts_greedily(self.options)
        launch = Launch(server_args, gpu_id, nccl_port, target_worker, self.ranks, greedy)
        self._kind = KINDS[self.options.drafter]
        module = import_module(f"sglang_hspark.drafters.{self._kind.module}")
        with unadapted(target_worker.model_runner.model):
            self.drafter: Drafter = module.load(launch)
        for runner in self.drafter.runners:
            runner.hspark_drafter = self.drafter  # for the patch `weight_updates`
        config = target_worker.model_runner.model_config.hf_config
        even = DeepSeekV4Target if is_deepseek_v4(config) else EvenTarget
        self.target: Target = (
            even(target_worker, self.options.widths, self.drafter.update)
            if self.options.widths
            else PackedTarget(target_worker, self.options.max_chain + 1, self.drafter.update)
        )
        # SGLang reads these.
        self._target_worker, self.model_runner = target_worker, target_worker.model_runner
        self._draft_worker = self.drafter.model_worker
        self.draft_parallel_layout = self.drafter.parallel_layout

    def init_attention_backends(self) -> None:
        """The last stage of SGLang's start-up before it captures the target's graphs."""
        self.drafter.init_attention()
        shape, target, runner = self._shape(), self.target, self.model_runner
        table = runner.req_to_token_pool.req_to_token
        policy = policies.build_policy(self.options, shape, table.device)
        padded = graph_batch_size(shape.row_cap, runner.max_running_requests, target.width)
        buffers = Buffers(shape, table, padded + shape.pool)
        with unadapted(runner.model):
            self.drafter.attach(buffers.verified)
        self.eager = EagerStages(policy, buffers)
        parts = self.drafter, target, policy, self.eager, buffers
        self.decoder = Decoder(*parts, self.ranks, Meter(label_of(self.options.drafter)))

        tiers = tiers_up_to(shape.row_cap, GRAPH_TIER_ROWS).tolist()
        self.self_check = SelfCheck(self.decoder, tiers)
        target.prepare_graphs(tiers, buffers.query_offsets)
        # SGLang keeps one float32 buffer of logits for all graphs, of batch x width rows.
        rows = memory.shared_logits_rows(shape, target.logits_dtype)
        for each in self.decoder.runners:
            each.max_decode_logits_rows = lambda: rows

    def _shape(self) -> Shape:
        runner, config = self.model_runner, self.model_runner.model_config
        shape = Shape(
            pool=len(runner.req_to_token_pool.req_to_token),
            context=config.context_len,
            vocab=config.vocab_size,
            gamma=self.drafter.gamma,
            chain=self.target.width - 1,
            row_cap=0,
            drafter=bool(self.drafter.runners),
            widths=self.options.widths,
        )
        free_gb = self.ranks.available_memory_gb(
            SpecTpSyncSite.DSPARK_MEM, runner.device, self.gpu_id, group=get_dp_tp_group()
        )
        free = int(free_gb * 2**30) - shape.history_bytes  # the policy is still to be built
        row = memory.bytes_per_row(config, self.target.logits_dtype, self.drafter.tapped_layers)
        cap = memory.row_cap(free, row, runner.max_running_requests, self.target.width)
        cap = min([cap, *memory.capturers_rows()])
        if shape.widths:
            cap = even_row_cap(cap, runner.max_running_requests, shape.widths)
        return shape._replace(row_cap=cap)

    def init_cuda_graphs(self) -> None:
        """The last stage of SGLang's start-up, so the first at which a step can be timed."""
        decoder, policy, graphs = self.decoder, self.decoder.policy, self.target.graphs
        self.target.finish_graphs()
        self.drafter.capture_graphs(graphs)
        if graphs:
            decoder.stages = GraphStages(self.eager, graphs, self.drafter)
        with torch.get_device_module(decoder.device).stream(self.model_runner.forward_stream):
            self.costs = StepCosts(decoder, self.options)
            policy.reset()
        beside = " and the lookup" if policy.shape.drafter else ", so the lookup alone"
        widths = " or ".join(map(str, policy.shape.widths))
        even = f"verified evenly at a width of {widths} as {self.options.why_even}"
        logger.info(
            "HYBRID_SPARK: %s, chains of up to %d tokens, %d rows a step at the most, %s, %s, %s",
            self._kind.name + beside,
            policy.shape.chain,
            policy.shape.row_cap,
            even if widths else "verified packed",
            "in graphs" if graphs else "without graphs",
            policy.curve,
        )

    def forward_batch_generation(
        self,
        batch: ScheduleBatch,
        on_publish: Publish = None,
        grammar_barrier: GrammarBarrier = None,
        **_: Any,
    ) -> GenerationBatchResult:
        if batch.forward_mode.is_extend():
            return self._prefill(batch, on_publish)
        return self._decode(batch, on_publish, grammar_barrier)

    def _prefill(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        """Of requests that are new, cached, chunked or retracted."""
        if batch.after_idle_gap:
            self.costs.stopwatch.restart()
        result = self.drafter.prefill(batch, publish)
        new = batch.reqs[: len(batch.reqs) - len(batch.decoding_reqs or ())]
        for req, anchor in zip(new, result.next_token_ids, strict=False):
            if req is not batch.chunked_req:
                policies.admit(self.decoder.policy, req, req.get_fill_ids(), anchor)
                note_undrafted(req, len(req.output_ids))
        if batch.decoding_reqs:
            arrivals.follow_mixed(self.decoder.policy, batch, result)
        self.costs.after_prefill(batch.prefix_lens, batch.extend_lens)
        return result

    def _decode(
        self, batch: ScheduleBatch, publish: Publish, grammar_barrier: GrammarBarrier
    ) -> GenerationBatchResult:
        if batch.after_idle_gap:
            self.costs.stopwatch.interrupt()
        if batch.seq_lens.is_cuda:  # the scheduler made it on its own stream
            batch.seq_lens.record_stream(torch.cuda.current_stream())
        policy, pool_indices = self.decoder.policy, [req.kv.req_pool_idx for req in batch.reqs]
        arrivals.admit_handed_over(policy, batch)
        policy.narrow(pool_indices, reserve.take_widths(batch.reqs))
        result = self.decoder.step(policy.plan(pool_indices), batch, grammar_barrier)
        self.costs.after_step()
        if publish is not None:
            publish(result.new_seq_lens)
        return result

    # The rest answers the scheduler's questions.

    def _draft_model_runners(self) -> tuple[Any, ...]:
        return tuple(self.drafter.runners) * self.drafter.has_kv

    @property
    def last_shared_read_runner(self) -> Any:
        """The scheduler changes the table of slots once this runner has read it. A draft runner
        gives no early signal, so it then waits for the whole step."""
        return self.drafter.runners[0] if self.drafter.runs_in_commit else self.model_runner

    def weight_update_runners(self) -> list[tuple[str, Any]]:
        return [("draft", runner) for runner in self.drafter.runners]

    @property
    def spec_v2_attn_backends(self) -> tuple[Any, ...]:
        return tuple(runner.attn_backend for runner in self.decoder.runners)

    def block_accept_estimate_log_suffix(self) -> str:
        """It goes into the decode log line."""
        return self.decoder.meter.log_line()

    def get_confidence_budget_prepare(self) -> None:
        """There is no budget to prepare: the policy plans inside the step."""

    def dump_info_records(self) -> None:
        """We keep no records for /server_info."""
