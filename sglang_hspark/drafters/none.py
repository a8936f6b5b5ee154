"""For a model with no drafter, which the prompt lookup serves alone."""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite

from sglang_hspark.drafters.interface import Draft, Drafter, Launch, Publish
from sglang_hspark.options import options_of


class NoDrafter(Drafter):
    passes = 0
    tapped_layers, shares_checkpoint = 0, False
    model_worker = parallel_layout = None
    runners = graph_batch_sizes = ()

    def __init__(self, launch: Launch) -> None:
        self._launch, self.gamma = launch, options_of(launch.server_args).gamma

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

    def propose(self, batch: ScheduleBatch, passes: int) -> Draft:
        return Draft.empty(len(batch.reqs), self.gamma, torch.device(batch.device))


load = NoDrafter
