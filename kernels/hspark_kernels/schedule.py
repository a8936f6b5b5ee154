"""The work list of FlashInfer's FA2 prefill kernel, from lengths that only the device knows.

It is the list that FlashInfer 0.7.2 plans on the host, for CUDA graphs and pages of one token.
An item is one tile of a request's query rows against one chunk of its KV. The chunk is the
shortest that leaves no more items than the card runs at once, so that a lone request fills it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import dispatch

SHORTEST_CHUNK = tl.constexpr(128)
TILE = 4096  # pairs of an item and a request that one program holds


class Tiling(NamedTuple):
    group: int  # query heads to a KV head; a query row counts this many times
    tile: int  # such rows in an item
    at_once: int  # items that the card runs at once
    window: int  # earlier tokens that a row sees, or -1 for all


class WorkList(NamedTuple):
    """int32, but for `valid`. Items that are not valid hold zeros."""

    query_start: Tensor  # [max_batch + 1]
    kv_start: Tensor  # [max_batch + 1]
    kv_length: Tensor  # [max_batch]
    request: Tensor  # [items]
    query_tile: Tensor  # [items]
    kv_chunk: Tensor  # [items]
    valid: Tensor  # uint8 [items]
    row_parts: Tensor  # [tier + 1]; where a row's partial results start. Padding has none
    request_parts: Tensor  # [max_batch + 1]; where a request's do
    chunk: Tensor  # [1]
    tier: Tensor  # [1]

    @classmethod
    def empty(cls, max_batch: int, tier: int, items: int) -> "WorkList":
        """Apart from any workspace of FlashInfer's, and holding no valid plan."""
        sizes = (
            max_batch + 1,
            max_batch + 1,
            max_batch,
            items,
            items,
            items,
            items,
            tier + 1,
            max_batch + 1,
            1,
            1,
        )
        work = cls(*(torch.full((size,), -1, dtype=torch.int32) for size in sizes))
        return work._replace(valid=work.valid.byte())


def schedule_torch(work: WorkList, before: Tensor, count: Tensor, tiling: Tiling) -> None:
    """Fills `work` for requests that add `count` rows to `before` tokens, both [batch]."""
    spare = 0, len(work.kv_length) - len(count)
    kv_length, count = F.pad((before + count) * (count > 0), spare), F.pad(count, spare)
    reach = kv_length.clamp(min=1, max=tiling.window + tiling.tile if tiling.window >= 0 else None)
    tiles = -(-count * tiling.group // tiling.tile)
    low, high = torch.full_like(reach[0], SHORTEST_CHUNK.value), reach.max()
    for _ in range(32):
        middle = (low + high) // 2
        over = (low < high) & ((tiles * -(-reach // middle)).sum() > tiling.at_once)
        low, high = torch.where(over, middle + 1, low), torch.where(over, high, middle)
    chunks = -(-reach // low)

    def starts(sizes: Tensor) -> Tensor:
        return F.pad(sizes.cumsum(0), (1, 0))

    first, query_start = starts(tiles * chunks), starts(count)
    item = torch.arange(len(work.request), device=count.device)
    valid = item < first[-1]
    request = (torch.searchsorted(first, item, right=True) - 1) * valid
    local = (item - first[request]) * valid
    tier = len(work.row_parts) - 1
    earlier = torch.arange(tier + 1, device=count.device)[:, None] - query_start[:-1]
    row_parts = (earlier.clamp(min=0).minimum(count) * chunks).sum(-1)
    fields = (
        *(query_start, starts(kv_length), kv_length),
        *(request, local // chunks[request], local % chunks[request], valid),
        *(row_parts, starts(count * chunks), low, torch.full_like(low, tier)),
    )
    for out, field in zip(work, fields, strict=True):
        out.copy_(field)


@triton.jit(do_not_specialize=["batch", "max_batch", "items", "tier"])
def _schedule(
    query_starts: tl.tensor,  # out, and the next ten: the fields of WorkList
    kv_starts: tl.tensor,
    kv_lengths: tl.tensor,
    requests: tl.tensor,
    query_tiles: tl.tensor,
    kv_chunks: tl.tensor,
    valid: tl.tensor,
    row_parts: tl.tensor,
    request_parts: tl.tensor,
    out_chunk: tl.tensor,
    out_tier: tl.tensor,
    befores: tl.tensor,
    counts: tl.tensor,
    batch: int,
    max_batch: int,
    items: int,
    tier: int,
    GROUP: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    WINDOW: tl.constexpr,
    BATCH_LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.arange(0, BATCH_LANES)
    count = tl.load(counts + lane, mask=lane < batch, other=0).to(tl.int32)
    kv_length = tl.load(befores + lane, mask=count > 0, other=0).to(tl.int32) + count
    reach = tl.maximum(kv_length, 1)
    if WINDOW >= 0:
        reach = tl.minimum(reach, WINDOW + QUERY_TILE)
    tiles = tl.cdiv(count * GROUP, QUERY_TILE)
    # Every program repeats the search, so that none waits for another.
    low, high = tl.full([], SHORTEST_CHUNK, tl.int32), tl.max(reach)
    while low < high:
        middle = (low + high) // 2
        over = tl.sum(tiles * tl.cdiv(reach, middle)) > AT_ONCE
        low, high = tl.where(over, middle + 1, low), tl.where(over, high, middle)
    chunks = tl.cdiv(reach, low)
    own, query_start = tiles * chunks, tl.cumsum(count) - count

    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    local = at[:, None] - (tl.cumsum(own) - own)[None, :]
    owner = ((local >= 0) & (local < own[None, :])).to(tl.int32)
    local, each = tl.sum(owner * local, 1), tl.maximum(tl.sum(owner * chunks[None, :], 1), 1)
    tl.store(requests + at, tl.sum(owner * lane[None, :], 1), mask=at < items)
    tl.store(query_tiles + at, local // each, mask=at < items)
    tl.store(kv_chunks + at, local % each, mask=at < items)
    tl.store(valid + at, (at < tl.sum(own)).to(tl.uint8), mask=at < items)
    earlier = tl.minimum(tl.maximum(at[:, None] - query_start[None, :], 0), count[None, :])
    tl.store(row_parts + at, tl.sum(earlier * chunks[None, :], 1), mask=at <= tier)
    if tl.program_id(0) == 0:
        tl.store(query_starts + lane, query_start, mask=lane <= max_batch)
        tl.store(kv_starts + lane, tl.cumsum(kv_length) - kv_length, mask=lane <= max_batch)
        tl.store(kv_lengths + lane, kv_length, mask=lane < max_batch)
        parts = count * chunks
        tl.store(request_parts + lane, tl.cumsum(parts) - parts, mask=lane <= max_batch)
        tl.store(out_chunk, low)
        tl.store(out_tier, tier)


def schedule_triton(work: WorkList, before: Tensor, count: Tensor, tiling: Tiling) -> None:
    max_batch, items, tier = len(work.kv_length), len(work.request), len(work.row_parts) - 1
    lanes = max(triton.next_power_of_2(max_batch + 1), 128)
    block = max(TILE // lanes, 1)
    _schedule[(triton.cdiv(max(items, tier + 1), block),)](
        *work, before, count, len(count), max_batch, items, tier, *tiling, lanes, block
    )


schedule = dispatch(schedule_triton, schedule_torch)
