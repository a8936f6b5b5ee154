"""DSpark, which drafts a block in one pass. SGLang's own DSpark worker loads and runs the model.

That worker must see a window of gamma + 1 tokens. Everything else in SGLang sees our verify width,
the longest chain + 1, as `speculative_num_draft_tokens`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_exec, get_model, get_spec
from sglang.srt.speculative.dspark_components import dspark_planner
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from torch import Tensor

from hspark_kernels.pack import BatchPositions
from sglang_hspark.drafters.interface import Draft, Drafter, Launch, Origin, Publish
from sglang_hspark.options import options_of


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


class DSparkDrafter(Drafter):
    def __init__(self, launch: Launch) -> None:
        self.gamma, self._ranks = options_of(launch.server_args).gamma, launch.ranks
        drafting = envs.SGLANG_DSPARK_USE_GREEDY_DRAFT.override(launch.greedy)
        # Past its window a drafter only guesses worse, which the policy learns.
        any_window = envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.override(True)
        # Whoever releases the weights' memory goes on to load the target's, but not the drafter's.
        backed_up = get_exec().features.override(enable_draft_weights_cpu_backup=True)
        with self._own_width(), _ragged_mode(), drafting, any_window, backed_up:
            self._stock = stock = DSparkWorkerV2(*launch[:4])
        if stock._verify_epilogue is not None:  # DSpark's acceptance, at the end of each graph
            stock.model_runner.capture_tail_hooks.remove(stock._verify_epilogue.capture_hook)

        model = stock.draft_model  # DeepSeek-V4's has its own name for the count
        self.tapped_layers = getattr(model, "num_target_features", 0) or model.num_context_features
        self.shares_checkpoint = get_spec().speculative_draft_model_path == get_model().model_path
        self.model_worker, self.parallel_layout = stock.draft_worker, stock.draft_parallel_layout
        self._runner = stock.draft_model_runner
        self.runners = [self._runner]
        self.graph_batch_sizes: Sequence[int] = ()

    def _own_width(self) -> AbstractContextManager[Any]:
        return get_spec().override(speculative_num_draft_tokens=self.gamma + 1)

    def init_attention(self) -> None:
        with self._own_width():
            self._stock.init_attention_backends()

    def capture_graphs(self, target_graphs: Any) -> None:
        with self._own_width():
            self._stock.init_cuda_graphs()
        graphs = self._runner.decode_cuda_graph_runner
        if graphs and self._stock._draft_sampler:  # else no graph ends in a block
            self.graph_batch_sizes = graphs.capture_bs
        self._runner.init_decode_cuda_graph = self._recapture

    def _recapture(self) -> None:
        """For a weight update that asks for it. Our graphs read the old ones' buffers, and to
        capture them again would disturb paused requests, so its drafts then count as eager."""
        self.graph_batch_sizes = ()
        with self._own_width(), self._stock._draft_context():
            type(self._runner).init_decode_cuda_graph(self._runner)

    def graph_buffers(self, batch: int) -> tuple[BatchPositions, Draft]:
        inputs, sampler = self._runner.decode_cuda_graph_runner.buffers, self._stock._draft_sampler
        positions = BatchPositions(
            table=self._stock.model_runner.req_to_token_pool.req_to_token,
            pool_indices=inputs.req_pool_indices[:batch],
            before=inputs.seq_lens[:batch],
            anchor=inputs.input_ids[: batch * sampler.query_token_num : sampler.query_token_num],
        )
        return positions, Draft(
            tokens=sampler.out[: batch * self.gamma].view(batch, self.gamma),
            confidence=sampler.confidence_out[:batch],
            greedy=sampler.params.greedy_mask[:batch],
            logits=sampler.step_logits,
            origin=Origin.GRAPH,
        )

    def prefill(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        return self._stock._forward_prefill(batch, publish)

    def propose(self, batch: ScheduleBatch, passes: int) -> Draft:
        stock, size, known = self._stock, len(batch.reqs), batch.seq_lens_cpu
        window = dspark_planner.alloc_verify_window(
            batch=batch,
            bs=size,
            device=stock.device,
            verify_num_draft_tokens=self.gamma + 1,
            block_pos_offsets=stock._block_pos_offsets,
            model_runner=stock.model_runner,
            seq_lens_cpu=batch.spec_info.nxt_kv_lens_cpu if known is None else known,
        )
        with stock._draft_context():
            proposed = stock._proposer.propose(
                batch=batch,
                draft_input=batch.spec_info,
                verify_window=window,
                bs=size,
                device=stock.device,
                target_model=stock.model_runner.model,
                sampling_info=batch.sampling_info,
            )
        block = proposed.draft_block
        return Draft(
            tokens=block.draft_tokens,
            confidence=self._ranks.sync(SpecTpSyncSite.DSPARK_PLAN, proposed.confidence),
            greedy=block.greedy_mask,
            logits=block.corrected_logits,
            origin=Origin.GRAPH if proposed.folded and self.graph_batch_sizes else Origin.EAGER,
        )

    def update(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        self._stock._kv_injector.inject_target_hidden(
            target_hidden=hidden, cache_loc=slots, positions=positions
        )


load = DSparkDrafter
