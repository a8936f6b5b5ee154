"""SGLang's DSpark worker as a source of blocks, or as a shell for a model with no drafter.

The drafter still sees a window of gamma + 1 tokens. Everything else in SGLang sees the verify
width, the longest chain + 1, as `speculative_num_draft_tokens`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_exec, get_model, get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.dspark_components import dspark_planner
from sglang.srt.speculative.dspark_components.dspark_draft import make_next_draft_input
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.spec_tp_sync import SpecTpSync, SpecTpSyncSite

from sglang_hspark.options import options_of
from sglang_hspark.worker import policies
from sglang_hspark.worker.stages import Block

Publish = Callable[[torch.Tensor], None] | None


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


class DraftingWorker(DSparkWorkerV2):
    """With no drafter, DSpark's own methods take it for a pipeline stage that holds none."""

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        self.shares_checkpoint = get_spec().speculative_draft_model_path == get_model().model_path
        if get_spec().speculative_draft_model_path is None:
            BaseSpecWorker.__init__(self)
            self.server_args, self.gpu_id, self._target_worker = server_args, gpu_id, target_worker
            self._hosts_draft, self.gamma = False, get_spec().speculative_dspark_block_size
            self._draft_worker = self._draft_sampler = self._kv_injector = None
            self._draft_graph_group = get_dp_tp_group()
            self._tp_sync = SpecTpSync(self._draft_graph_group)
            return
        greedily = policies.drafts_greedily(options_of(server_args))
        drafting = envs.SGLANG_DSPARK_USE_GREEDY_DRAFT.override(greedily)
        # Past its window a drafter only guesses worse, which the policy learns.
        any_window = envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.override(True)
        # Whoever releases the weights' memory goes on to load the target's, but not the drafter's.
        backed_up = get_exec().features.override(enable_draft_weights_cpu_backup=True)
        with _drafter_width(), _ragged_mode(), drafting, any_window, backed_up:
            super().__init__(server_args, gpu_id, nccl_port, target_worker)
        if self._verify_epilogue is not None:  # DSpark's acceptance, at the end of each graph
            self.model_runner.capture_tail_hooks.remove(self._verify_epilogue.capture_hook)

    @property
    def runners(self) -> tuple[Any, ...]:
        """The target's, then the drafter's if there is one."""
        return self.model_runner, *self._draft_model_runners()

    def init_attention_backends(self) -> None:
        with _drafter_width():
            super().init_attention_backends()

    def init_cuda_graphs(self) -> None:
        with _drafter_width():
            super().init_cuda_graphs()

    def recapture_drafter(self) -> None:
        runner = self.draft_model_runner
        with _drafter_width(), self._draft_context():
            type(runner).init_decode_cuda_graph(runner)

    def get_confidence_budget_prepare(self) -> None:
        """The scheduler has no budget to prepare: the policy plans inside the step."""

    def prefill(self, batch: ScheduleBatch, on_publish: Publish) -> GenerationBatchResult:
        if self._hosts_draft:
            return self._forward_prefill(batch, on_publish)
        result = super().forward_batch_generation(batch, on_publish)
        result.logits_output.hidden_states = None
        tokens = self._tp_sync.sync(SpecTpSyncSite.DSPARK_TARGET, result.next_token_ids)
        result.next_draft_input = make_next_draft_input(
            bonus_tokens=tokens, new_seq_lens=result.new_seq_lens
        )
        return result

    def draft(self, batch: ScheduleBatch) -> tuple[Block, bool]:
        """DSpark's block, and whether it came from the drafter's graphs."""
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
        return block, draft.folded
