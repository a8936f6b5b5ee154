"""Gemma 4's MTP. It has no KV: every pass attends to the target's, from its last position."""

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.frozen_kv_mtp_worker_v2 import FrozenKVMTPWorkerV2

from sglang_hspark.drafters.eagle.serial import SerialDrafter
from sglang_hspark.drafters.interface import Launch, Publish, Verified
from sglang_hspark.drafters.passes import Size, Work


class FrozenKVDrafter(SerialDrafter):
    has_kv = False

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, FrozenKVMTPWorkerV2)

    def target_width(self) -> int:
        return self.runners[0].model.backbone_hidden_size

    state_width = target_width

    def attach(self, verified: Verified) -> None:
        own, target = self.runners[0], self.target  # a backend reads these as it is built
        own.token_to_kv_pool = target.token_to_kv_pool
        own.kv_index_translator = target.kv_index_translator
        own.kv_cache_dtype = target.kv_cache_dtype
        own.kv_cache_dtype_str = target.kv_cache_dtype_str
        super().attach(verified)
        self.by_tier = [Work(self._keep_last)]

    def prefill_both(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        result = self.stock.forward_batch_generation(batch, publish)
        self.states[batch.req_pool_indices] = result.next_draft_input.hidden_states
        return result

    def _keep_last(self, size: Size) -> None:
        last = self.verified_hidden[self.last_accepted(size.batch)]
        self.states[self.pool_indices[: size.batch]] = last

    def begin(self, batch: int) -> None:
        self.token[:batch] = self.anchors[:batch]
        self.position[:batch] = (self.before[:batch] - 1).clamp_(min=0)
