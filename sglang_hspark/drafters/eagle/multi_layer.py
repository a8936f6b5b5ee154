"""An MTP head with a layer for each token of the block, as MiMo's and Step's.

Layer d's KV at a position comes from the token d + 1 places on. So every step ends with a pass of
each layer over the accepted rows, and those passes draft the whole next block. Near a request's end
those tokens were drafts, and may have been wrong. So its last rows, the tail, are run again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch
from sglang.srt.speculative.eagle_info import EagleDraftExtendInput
from sglang.srt.speculative.multi_layer_eagle_worker_v2 import MultiLayerEagleWorkerV2
from torch import Tensor

from hspark_kernels.pack import QueryOffsets
from sglang_hspark.attention.layout import layout_of
from sglang_hspark.drafters.eagle.base import EagleDrafter, Onward
from sglang_hspark.drafters.interface import Launch, Publish, Verified
from sglang_hspark.drafters.passes import Forward, Pass, Places, Size, Work


class MultiLayerDrafter(EagleDrafter):
    passes, runs_in_commit = 0, True

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, MultiLayerEagleWorkerV2)
        self.free_tokens, self._tail = self.gamma, self.gamma - 1

    def attach(self, verified: Verified) -> None:
        super().attach(verified)
        pool, width, integers = len(verified.table), self.target_width(), self.before.new_zeros
        # By request: its next block, and its tail's inputs, of which the last `_held` are real.
        self._blocks, self._tail_tokens = integers(pool, self.gamma), integers(pool, self.gamma)
        self._confidences = torch.zeros_like(self._blocks, dtype=torch.float32)
        self._tail_hidden, self._held = self.by_request(self.gamma, width), integers(pool)
        # Of the passes: each request's tail and then its accepted rows, packed.
        rows = self._rows_of(Size(len(self.before), len(verified.target_tokens)))
        self._tokens, self._positions, self._slots = (integers(rows) for _ in range(3))
        self._hidden, self._seen = self.verified_hidden.new_zeros(rows, width), integers(rows)
        self._offsets = QueryOffsets(*map(torch.zeros_like, verified.query_offsets))
        with self.drafting():
            widest = self.width + self._tail
            layers = Pass(self.runners, widest, self._places, self._extend, before_norm=True)
        self.by_tier, self.by_batch = [Work(self._pack), layers], [Work(self._copy_block)]

    def draft_block(self, size: Size, passes: int) -> None:
        self.by_batch[0](size)

    def _copy_block(self, size: Size) -> None:
        pool_indices = self.pool_indices[: size.batch]
        self.draft.tokens[: size.batch] = self._blocks[pool_indices]
        self.draft.confidence[: size.batch] = self._confidences[pool_indices]

    def _rows_of(self, size: Size) -> int:
        return size.rows + size.batch * self._tail

    def _places(self, size: Size) -> Places:
        n, rows = size.batch, self._rows_of(size)
        packed = self._positions[:rows], self._slots[:rows], layout_of(self._offsets, n, rows)
        return Places(self.pool_indices[:n], self._seen[:n], *packed)

    def _pack(self, size: Size) -> None:
        n, rows, verified = size.batch, self._rows_of(size), self.verified
        pool_indices, accepted = self.pool_indices[:n], self.accept_lengths[:n]
        tail = self._held[pool_indices].minimum(self.before[:n]) * (accepted > 0)
        ends = (tail + accepted).cumsum(0)
        self._offsets.length[:n], self._offsets.start[1 : n + 1] = tail + accepted, ends
        self._seen[:n] = self.before[:n] - tail

        row = torch.arange(rows, device=ends.device)
        request, real = torch.searchsorted(ends, row, right=True).clamp_(max=n - 1), row < ends[-1]
        offset = (row - (ends - accepted)[request]) * real  # from the anchor
        owner, position = pool_indices[request], (self.before[request] + offset) * real
        self._positions[:rows], self._slots[:rows] = (
            position,
            verified.table[owner, position] * real,
        )
        new = (verified.query_offsets.start[request] + offset).clamp_(0, size.rows - 1)
        old = owner, offset.clamp(max=-1)
        self._tokens[:rows] = self._tail_tokens[old].where(offset < 0, verified.target_tokens[new])
        hidden = self._tail_hidden[old].where(offset[:, None] < 0, self.verified_hidden[new])
        self._hidden[:rows] = hidden

    def _extend(self, size: Size, *layers: Forward) -> None:
        n, rows = size.batch, self._rows_of(size)
        inputs = self._offsets.length[:n].long(), self._tokens[:rows], self._hidden[:rows]
        self._run_layers(layers, self.pool_indices[:n], *inputs, onward={})

    def _run_layers(
        self,
        layers: Sequence[Callable[..., Any]],
        pool_indices: Tensor,
        counts: Tensor,
        tokens: Tensor,
        hidden: Tensor,
        onward: Onward,
    ) -> None:
        """Over packed rows, of which the requests have these `counts`."""
        last = (counts.cumsum(0) - 1).clamp_(min=0)
        tail = (last[:, None] + torch.arange(-self._tail, 1, device=last.device)).clamp_(min=0)
        self._tail_tokens[pool_indices], self._tail_hidden[pool_indices] = (
            tokens[tail],
            hidden[tail],
        )
        self._held[pool_indices] = counts.clamp(max=self._tail)
        written = last.where(counts > 0, len(tokens))  # a graph's padding has no rows
        for depth, layer in enumerate(layers):
            output = layer(tokens, hidden, last)
            drafted, confidence = self.likeliest(output.next_token_logits)
            self._blocks[:, depth][pool_indices] = drafted
            self._confidences[:, depth][pool_indices] = confidence
            tokens = _shifted(tokens, written, _unless_known(drafted, onward, depth + 1))
            if self.own.chain_mtp_hidden_states:
                hidden = output.hidden_states

    def prefill_both(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        result = self.stock.target_worker.forward_batch_generation(
            batch, capture_hidden_mode=CaptureHiddenMode.FULL, return_kv_loc_plan=True
        )
        plan, result.kv_loc_plan, result.new_seq_lens = result.kv_loc_plan, None, batch.seq_lens
        if publish is not None:
            publish(batch.seq_lens)
        batch.spec_info = EagleDraftExtendInput(num_tokens_per_req=1)
        with self.drafting():
            prompts = ForwardBatch.init_new(
                batch,
                self.runners[0],
                capture_hidden_mode=CaptureHiddenMode.FULL,
                return_hidden_states_before_norm=True,
                kv_loc_plan=plan,
            )
            prompts.return_logprob = False
            counts, onward = prompts.extend_seq_lens.long(), self.onward(batch)
            ends, tokens = counts.cumsum(0), result.next_token_ids.long()
            tokens = _shifted(batch.input_ids, ends - 1, _unless_known(tokens, onward, 0))
            layers = [partial(_prefill_layer, runner, prompts) for runner in self.runners]
            hidden = result.logits_output.hidden_states
            self._run_layers(layers, batch.req_pool_indices, counts, tokens, hidden, onward)
        return result


def _prefill_layer(
    runner: Any, prompts: ForwardBatch, tokens: Tensor, hidden: Tensor, _: Any
) -> Any:
    """In a prefill, SGLang scores each request's last row by itself."""
    own = replace(
        prompts, input_ids=tokens, spec_info=replace(prompts.spec_info, hidden_states=hidden)
    )
    return runner.forward(own).logits_output


def _shifted(tokens: Tensor, last: Tensor, incoming: Tensor) -> Tensor:
    """Each row gets the next one's token, and the `last` rows the `incoming` ones. Those may point
    just past the end."""
    return torch.cat([tokens[1:], tokens[:1], tokens[:1]]).index_put_((last,), incoming)[:-1]


def _unless_known(guessed: Tensor, onward: Onward, depth: int) -> Tensor:
    for place, tokens in onward.items():
        if depth < len(tokens):
            guessed = guessed.clone()
            guessed[place].fill_(tokens[depth])
    return guessed
