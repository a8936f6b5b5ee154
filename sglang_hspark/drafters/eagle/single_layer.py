"""EAGLE, EAGLE-3, and an MTP head of one layer.

Its KV at a position comes from the target's hidden state there and the token that follows. So every
step ends with one pass over the whole tier, the extension. At a request's last accepted row, that
also drafts the first token of its next block. Under even verification the extension has the
target's width, so any attention backend can run it.
"""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2
from torch import Tensor

from sglang_hspark.attention.layout import layout_of
from sglang_hspark.drafters.eagle.serial import SerialDrafter
from sglang_hspark.drafters.eagle.shared_indices import SharedIndices, shares_indices
from sglang_hspark.drafters.interface import Launch, Publish, Verified
from sglang_hspark.drafters.passes import Forward, Pass, Places, Size


class SingleLayerDrafter(SerialDrafter):
    free_tokens, runs_in_commit = 1, True

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, EAGLEWorkerV2)

    def state_width(self) -> int:
        return self.runners[0].model_config.spec_hidden_size

    def attach(self, verified: Verified) -> None:
        super().attach(verified)
        self._first = self.before.new_zeros(len(verified.table))  # by request, as is the next
        self._confidence = torch.zeros_like(self._first, dtype=torch.float32)
        self._shared: SharedIndices | None = None
        if shares_indices(own := self.own):
            self._shared = SharedIndices(
                verified.table, own.dsa_index_topk, own.dsa_seed_topk_width
            )
        with self.drafting():
            self.by_width = {width: self._extension(width) for width in self.widths}
            self.by_tier = [] if self.widths else [self._extension(self.width)]

    def _extension(self, width: int) -> Pass:
        return Pass(self.runners, width, self._tier_places, self._extend)

    def prefill_both(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        for tokens in filter(None, self.onward(batch).values()):
            batch.chunked_req_next_prompt_token = tokens[0]  # SGLang's misses a retracted output
        result = self.stock.forward_batch_generation(batch, publish)
        drafted = result.next_draft_input
        first = self.in_target_ids(drafted.topk_index[:, 0])
        self._keep(batch.req_pool_indices, drafted.hidden_states, first, drafted.topk_p[:, 0])
        if self._shared:
            self._shared.by_request[batch.req_pool_indices] = drafted.dsa_topk_indices
        return result

    def _keep(self, pool_indices: Tensor, state: Tensor, token: Tensor, confidence: Tensor) -> None:
        self.states[pool_indices], self._first[pool_indices] = state, token
        self._confidence[pool_indices] = confidence.float()

    def _tier_places(self, size: Size) -> Places:
        (n, tier), rows = size, self.verified.rows
        layout = None if self.widths else layout_of(self.verified.query_offsets, n, tier)
        return Places(
            self.pool_indices[:n], self.before[:n], rows.position[:tier], rows.slot[:tier], layout
        )

    def _extend(self, size: Size, forward: Forward) -> None:
        n, tier = size
        last = self.last_accepted(n).clamp_(max=tier - 1)
        chosen = self._shared.capture(forward.batch, last) if self._shared else None
        output = forward(self.verified.target_tokens[:tier], self.verified_hidden[:tier], last)
        drafted = self.likeliest(output.next_token_logits)
        self._keep(self.pool_indices[:n], output.hidden_states[last], *drafted)
        if self._shared and chosen is not None:
            self._shared.by_request[self.pool_indices[:n]] = chosen

    def _draft_token(self, size: Size, forward: Forward) -> None:
        if self._shared:
            self._shared.lend(forward.batch)
        super()._draft_token(size, forward)

    def begin(self, batch: int) -> None:
        pool_indices = self.pool_indices[:batch]
        self.draft.tokens[:batch, 0] = self.token[:batch] = self._first[pool_indices]
        self.draft.confidence[:batch, 0] = self._confidence[pool_indices]
        self.position[:batch] = self.before[:batch]
        self._find_slots(batch)

    def advance(self, batch: int) -> None:
        self.position[:batch] += self.pool_indices[:batch].sign()  # the padding stays at 0
        self._find_slots(batch)

    def _find_slots(self, batch: int) -> None:
        """They are those of the rows that the target is about to verify."""
        self.slot[:batch] = self.verified.table[self.pool_indices[:batch], self.position[:batch]]
