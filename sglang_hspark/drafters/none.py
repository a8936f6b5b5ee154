"""For a model with no drafter, which the prompt lookup serves alone."""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from torch import Tensor

from hspark_kernels.pack import BatchPositions
from sglang_hspark.drafters.interface import Draft, Drafter, Launch, Publish
from sglang_hspark.options import options_of


class NoDrafter(Drafter):
    name = "no drafter"
    tapped_layers, shares_checkpoint = 0, False
    model_worker = parallel_layout = None
    runners = graph_batch_sizes = ()

    def __init__(self, launch: Launch) -> None:
        self._launch, self.gamma = launch, options_of(launch.server_args).gamma

    def init_attention(self) -> None:
        """It has no attention."""

    def capture_graphs(self) -> None:
        """It has no pass to capture."""

    def graph_buffers(self, batch: int) -> tuple[BatchPositions, Draft]:
        raise KeyError(f"no graph was captured for a batch of {batch}")

    def prefill(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        # SGLang has captured its prefill graphs in this mode, as for any speculative algorithm.
        result = self._launch.target_worker.forward_batch_generation(
            batch, capture_hidden_mode=CaptureHiddenMode.FULL
        )
        result.new_seq_lens, result.logits_output.hidden_states = batch.seq_lens, None
        if publish is not None:
            publish(batch.seq_lens)
        tokens = self._launch.ranks.sync(SpecTpSyncSite.DSPARK_TARGET, result.next_token_ids)
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=tokens, new_seq_lens=batch.seq_lens
        )
        return result

    def propose(self, batch: ScheduleBatch) -> Draft:
        return Draft.empty(len(batch.reqs), self.gamma, torch.device(batch.device))

    def update(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        """It has no KV."""


load = NoDrafter
