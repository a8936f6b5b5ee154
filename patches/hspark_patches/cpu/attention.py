"""Attention over requests of any lengths, with torch's SDPA.

Lengths stay in tensors up to the one opaque operator that reads them, as they do for a GPU's
attention kernel. So the rest of the step runs as it would there: with no host read.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from hspark_kernels.common import opaque


@lru_cache(maxsize=1)  # the layers of a pass share them
def _masks(
    lengths: tuple[tuple[int, int], ...],
    group: int,
    causal: bool,
    window: int,
    chunk: int,
    dtype: torch.dtype,
) -> list[Tensor | None]:
    """For each request's tokens before this pass and rows in it, with a `group` of heads a row."""

    def mask_of(before: int, count: int) -> Tensor | None:
        if window < 0 and not chunk and not (causal and count > 1):
            return None
        mask = torch.full((count, before + count), -torch.inf, dtype=dtype)
        ahead = mask.triu(before + 1) if causal else torch.zeros_like(mask)
        mask = ahead + mask.tril(before - window - 1) if window >= 0 else ahead
        if chunk:
            chunks = torch.arange(before + count) // chunk
            mask.masked_fill_(chunks < chunks[before:, None], -torch.inf)
        return mask.repeat_interleave(group, dim=0)

    return [mask_of(*own) for own in lengths]


@opaque
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    requests: Tensor,
    scale: float,
    causal: bool,
    window: int,
    chunk: int = 0,
) -> Tensor:
    """`queries` [rows, heads, size] against the pools' `keys` and `values` [slot, kv heads, size].

    `requests` [batch, 3] has each one's index in `slots`, its tokens before this pass and its rows
    in it. Rows past the last request's are padding. A `window` of -1 sees all earlier tokens.
    With a `chunk` size, a row sees only its own chunk of the positions.
    """
    (rows, heads, _), kv_heads, dtype = queries.shape, keys.shape[1], queries.dtype
    batch, group = requests.tolist(), heads // kv_heads
    lengths = tuple((before, count) for _, before, count in batch)
    # The heads that share a KV head count as more rows of one, which SDPA runs far faster.
    grouped = queries.unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)[None]
    sizes = [group * count for _, count in lengths]
    *own_queries, padding = grouped.split([*sizes, rows * group - sum(sizes)], dim=2)
    seen, masks = [], _masks(lengths, group, causal, window, chunk, dtype)
    for (index, before, count), q, mask in zip(batch, own_queries, masks, strict=True):
        if count:
            own = slots[index, : before + count]
            k, v = (pool.index_select(0, own).to(dtype) for pool in (keys, values))  # from FP8
            k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
            seen.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale))
    seen.append(padding.new_zeros(*padding.shape[:-1], values.shape[2]))
    return torch.cat(seen, dim=2)[0].unflatten(1, (rows, group)).transpose(0, 1).flatten(1, 2)


class CpuAttention(AttentionBackend):
    supports_ragged_verify_graph = True
    needs_cpu_seq_lens = False
    zeroes_unused_rows = True

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.max_context_len = runner.model_config.context_len
        self._chunk = runner.attention_chunk_size or 0

    def support_triton(self) -> bool:
        return False

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph makes its metadata itself, from the runner's buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, batch: ForwardBatch) -> None:
        if batch.forward_mode.is_target_verify():
            before, count = batch.seq_lens, batch.spec_info.draft_token_num
            if (layout := batch.spec_info.ragged_verify_layout) is not None:
                count = layout.verify_lens
        elif batch.forward_mode.is_decode():
            before, count = batch.seq_lens - 1, 1
        else:
            before, count = batch.extend_prefix_lens, batch.extend_seq_lens
        index = batch.req_pool_indices
        self.forward_metadata = torch.stack([index, before, torch.zeros_like(index) + count], dim=1)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if sinks is not None:
            raise NotImplementedError("the CPU platform has no attention sinks")
        pool = self.token_to_kv_pool
        if save_kv_cache and k is not None:
            pool.set_kv_buffer(layer, KVWriteLoc(forward_batch.out_cache_loc), k, v)
        return attend(
            q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            *pool.get_kv_buffer(layer.layer_id),
            self.req_to_token_pool.req_to_token,
            self.forward_metadata,
            layer.scaling,
            layer.attn_type != AttentionType.ENCODER_ONLY,
            layer.sliding_window_size,
            self._chunk * layer.use_irope,
        ).flatten(1)

    forward_decode = forward_extend
