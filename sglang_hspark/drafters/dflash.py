"""DFlash, which drafts a block in one pass over the anchor and a row of masks. Its KV is made
straight from the target's hidden states, so it keeps up without running."""

from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.dflash_worker_v2 import (
    DFlashWorkerV2,
    _resolve_dflash_embedding_module,
)
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sglang_hspark.drafters.dflash_heads import Block, Heads
from sglang_hspark.drafters.interface import Launch, Publish, Verified
from sglang_hspark.drafters.passes import Forward, Pass, Places, Size, Work
from sglang_hspark.drafters.staged import StagedDrafter


class DFlashDrafter(StagedDrafter):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, DFlashWorkerV2)
        stock = self.stock
        if stock._target_logits_processor:  # it would leave each rank its own part of the logits
            stock._target_logits_processor.defer_verify_gather = False
        self.runners, self.tapped_layers = (
            [stock.draft_model_runner],
            stock.draft_model.num_context_features,
        )
        self._embed = _resolve_dflash_embedding_module(stock.draft_model, self.target.model)

    def attach(self, verified: Verified) -> None:
        super().attach(verified)
        stock, rows = self.stock, self.gamma + 1
        self._tokens, self._positions, self._slots = self.before.new_zeros(
            3, len(verified.table), rows
        )
        self._tokens.fill_(stock._mask_token_id)
        self._seen = torch.zeros_like(self.before)  # tokens of context, within the drafter's window
        self._heads, self._context = Heads(stock), None
        with self.drafting():
            block = Pass(self.runners, rows, self._places, self._run_block)
        self.by_batch = [Work(self._lay_out), block]
        if stock.lilicorr is not None:
            hidden = stock.draft_model.config.hidden_size
            self._context, self._hidden = (
                self.by_request(hidden),
                self.by_row(self.tapped_layers * hidden),
            )
            self.by_tier = [Work(self._keep_context)]

    def capture_graphs(self, target_graphs: Any) -> None:
        with self.own_width(), self.drafting():
            self.stock.draft_worker.init_cuda_graphs(capture_decode_cuda_graph=False)
        super().capture_graphs(target_graphs)
        # SGLang replaces these as it sees fit, but the graphs read them by address.
        self._in_graphs = self._derived_weights()
        self._workspaces = dict(getattr(self.stock._fused_kv_helper, "__dict__", {}))

    def _derived_weights(self) -> list[Tensor]:
        helper, head = self.stock._fused_kv_helper, self.stock.lilicorr
        stacked = [helper.flat_kv_weight_t, helper.k_norm_weights] if helper else []
        plain = (
            [value for value in vars(head).values() if not isinstance(value, dict)] if head else []
        )
        return [leaf for leaf in tree_leaves([stacked, plain]) if isinstance(leaf, Tensor)]

    def refresh(self) -> None:
        if self.stock._fused_kv_helper:
            self.stock._init_fused_kv_helper()
        for old, new in zip(self._in_graphs, self._derived_weights(), strict=True):
            old.data.copy_(new.data)

    def prefill_both(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        result = self.stock.forward_batch_generation(batch, publish)
        if self._context is not None:
            self._context[batch.req_pool_indices] = self.stock._lilicorr_anchor
        return result

    def draft_block(self, size: Size, passes: int) -> None:
        for work in self.by_batch:
            work(size)

    def _places(self, size: Size) -> Places:
        n = size.batch
        rows = self._positions[:n].flatten(), self._slots[:n].flatten()
        return Places(self.pool_indices[:n], self._seen[:n], *rows)

    def _lay_out(self, size: Size) -> None:
        stock, n = self.stock, size.batch
        pool_indices, before = self.pool_indices[:n], self.before[:n]
        self._tokens[:n, 0] = self.anchors[:n]
        torch.add(before[:, None], stock._block_pos_offsets, out=self._positions[:n])
        self._slots[:n] = self.verified.table[pool_indices[:, None], self._positions[:n]]
        self._seen[:n] = before
        if stock.use_compact_draft_cache:  # it has a table of its own, of the latest slots alone
            self._seen[:n] = stock._compute_compact_draft_seq_lens(before)
            stock._rebuild_compact_draft_cache(
                req_pool_indices=pool_indices,
                prefix_lens=before,
                draft_prefix_lens=self._seen[:n],
                verify_out_cache_loc_2d=self._slots[:n],
                bs=n,
                block_size=self.gamma + 1,
            )

    def _run_block(self, size: Size, forward: Forward) -> None:
        n, tokens = size.batch, self._tokens[: size.batch].flatten()
        embeddings = self._embed(tokens)
        if self.stock._noise_embed_scale != 1:
            embeddings = embeddings * self.stock._noise_embed_scale
        hidden = forward(tokens, input_embeds=embeddings).hidden_states.unflatten(0, (n, -1))
        context = None if self._context is None else self._context[self.pool_indices[:n]]
        block = Block(hidden, self.anchors[:n], context)
        self.draft.tokens[:n], self.draft.confidence[:n] = self._heads.decode(block)

    def update(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        self.stock._append_target_hidden_to_draft_kv_by_loc(
            target_hidden=hidden, cache_loc=slots, positions=positions
        )
        if self._context is not None:
            self._hidden[: len(hidden)] = hidden

    def _keep_context(self, size: Size) -> None:
        assert self._context is not None
        last = self._hidden[self.last_accepted(size.batch)]
        context = self.stock.draft_model.project_target_hidden(last)
        self._context[self.pool_indices[: size.batch]] = context


load = DFlashDrafter
