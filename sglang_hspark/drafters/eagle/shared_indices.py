"""A sparse (DSA) MTP head may be trained to run its indexer once a block. Its later passes then
attend to the KV slots that it chose at the request's last accepted row."""

from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor


def shares_indices(stock: Any) -> bool:
    """`stock` is SGLang's draft worker. Unless the top-k is fused, its indices are not slots."""
    config, is_fused = stock.draft_runner.model_config.hf_config, envs.SGLANG_DSA_FUSE_TOPK.get()
    return is_deepseek_dsa(config) and stock.seed_dsa_topk_from_draft_extend and is_fused


class SharedIndices:
    def __init__(self, table: Tensor, top_k: int, width: int) -> None:
        """`table` is SGLang's, of KV slots. A row has `width` indices, the `top_k` first."""
        self._table = table[:, :top_k]
        self._columns = torch.arange(self._table.shape[1], device=table.device)
        self.by_request = table.new_zeros(len(table), width, dtype=torch.int32)

    def capture(self, batch: ForwardBatch, rows: Tensor) -> Tensor:
        """Where the pass over this `batch` will leave the indices of these `rows`."""
        chosen = self.by_request.new_zeros(len(rows), self.by_request.shape[1])
        batch.spec_info.dsa_seed_topk_capture, batch.spec_info.dsa_seed_topk_select = chosen, rows
        return chosen

    def lend(self, batch: ForwardBatch) -> None:
        """To a pass of one row a request. In a context shorter than the top-k, a kernel may read
        an index for every position. So those drafted since get their slots, in place of -1."""
        indices, slots = (own[batch.req_pool_indices] for own in (self.by_request, self._table))
        top = indices[:, : len(self._columns)]
        top.copy_(slots.where((top < 0) & (self._columns <= batch.positions[:, None]), top))
        batch.reuse_dsa_topk_indices, batch.spec_info.dsa_topk_indices = True, indices
