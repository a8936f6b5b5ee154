"""Packing: the granted chains, end to end, as the rows that the target verifies.

Padding rows read as request 0's anchor, but hold token 0 and write to KV slot 0, which SGLang
keeps for padding. Where every request has one width, the rows past its chain read so too, but have
their own positions and slots. The outputs are given, since the verify graphs read them by address.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.allocate import Grants, rows_held, rows_held_torch
from hspark_kernels.common import NO_TOKEN, dispatch

TAIL = tl.constexpr(256)


class Rows(NamedTuple):
    """int64 [tier] each."""

    token: Tensor  # the row's input: the anchor, or the chain's token before `offset`
    position: Tensor
    slot: Tensor  # in the KV pool
    request: Tensor
    offset: Tensor  # chain tokens that the row has seen
    sample: Tensor  # the token that it tests, if the drafter sampled that one, else NO_TOKEN

    def first(self, count: int) -> "Rows":
        return Rows(*(field[:count] for field in self))


class QueryOffsets(NamedTuple):
    """Each request's rows in the tier: `start` is attention's `qo_indptr`. They may be longer than
    the batch, and past it requests have no rows."""

    length: Tensor  # int32 [n]
    start: Tensor  # int32 [n + 1]


class BatchPositions(NamedTuple):
    """Where the requests stand in SGLang's tables."""

    table: Tensor  # int32 [pool, context]; each position's KV slot
    pool_indices: Tensor  # int64 [batch]
    before: Tensor  # int64 [batch]; the anchor's position
    anchor: Tensor  # int64 [batch], of any stride


def pack_torch(
    rows: Rows,
    query_offsets: QueryOffsets,
    positions: BatchPositions,
    tokens: Tensor,
    sampled: Tensor,
    grants: Grants,
    width: Tensor,
) -> None:
    """Fills `rows` and `query_offsets`. The first `sampled` [batch] of `tokens` were sampled.
    `width` is the last of the sizes that `allocate` was given."""
    held = rows_held_torch(grants.granted, width.int())
    query_offsets.length.copy_(F.pad(held, (0, len(query_offsets.length) - len(tokens))))
    query_offsets.start.copy_(F.pad(query_offsets.length.cumsum(0), (1, 0)))
    row = torch.arange(len(rows.token), device=tokens.device, dtype=torch.int32)
    real = row < query_offsets.start[-1]
    request = (torch.searchsorted(grants.start, row, right=True) - 1) * real
    offset = (row - grants.start[request]) * real
    text = torch.cat([positions.anchor[:, None], tokens, tokens[:, :1]], dim=1)
    position = (positions.before[request] + offset) * real
    slot = positions.table[positions.pool_indices[request], position] * real
    real &= offset <= grants.granted[request]
    request, offset = request * real, offset * real
    tests = real & (offset < grants.granted.minimum(sampled)[request])
    sample = torch.where(tests, text[request, offset + 1], NO_TOKEN.value)
    fields = text[request, offset] * real, position, slot, request, offset, sample
    for out, field in zip(rows, fields, strict=True):
        out.copy_(field)


@triton.jit(do_not_specialize=["anchor_stride", "context", "tier", "padded_batch"])
def _pack(
    out_tokens: tl.tensor,  # out, and the next seven: the fields of Rows and QueryOffsets
    out_positions: tl.tensor,
    out_slots: tl.tensor,
    out_requests: tl.tensor,
    out_offsets: tl.tensor,
    out_samples: tl.tensor,
    out_lengths: tl.tensor,
    out_starts: tl.tensor,
    table: tl.tensor,
    pool_indices: tl.tensor,
    befores: tl.tensor,
    anchors: tl.tensor,
    tokens: tl.tensor,
    sampled: tl.tensor,
    grants: tl.tensor,
    starts: tl.tensor,
    even_width: tl.tensor,
    anchor_stride: int,
    context: int,
    tier: int,
    padded_batch: int,
    CHAIN: tl.constexpr,
    WIDTH_LANES: tl.constexpr,
) -> None:
    request, batch = tl.program_id(0), tl.num_programs(0)
    granted, start = tl.load(grants + request), tl.load(starts + request)
    width = tl.load(even_width).to(tl.int32)
    length = rows_held(granted, width)
    used = tl.load(starts + batch - 1) + rows_held(tl.load(grants + batch - 1), width)
    offset = tl.arange(0, WIDTH_LANES)
    own, row, chain = offset < length, start + offset, tokens + request * CHAIN + offset
    real = offset <= granted
    anchor = tl.load(anchors + request * anchor_stride)
    token = tl.load(chain - 1, mask=real & (offset > 0), other=anchor)
    tests = offset < tl.minimum(granted, tl.load(sampled + request))
    sample = tl.load(chain, mask=tests, other=NO_TOKEN)
    position = tl.load(befores + request) + offset
    slot = tl.load(table + tl.load(pool_indices + request) * context + position, mask=own)
    tl.store(out_tokens + row, tl.where(real, token, 0), mask=own)
    tl.store(out_positions + row, position, mask=own)
    tl.store(out_slots + row, slot, mask=own)
    tl.store(out_requests + row, tl.where(real, request, 0), mask=own)
    tl.store(out_offsets + row, tl.where(real, offset, 0), mask=own)
    tl.store(out_samples + row, sample, mask=own)
    tl.store(out_lengths + request, length)
    tl.store(out_starts + request, start)

    # The programs share out what lies past the last row and the last request.
    for first in range(used + request * TAIL, tier, batch * TAIL):
        spare = first + tl.arange(0, TAIL)
        tl.store(out_tokens + spare, 0, mask=spare < tier)
        tl.store(out_positions + spare, 0, mask=spare < tier)
        tl.store(out_slots + spare, 0, mask=spare < tier)
        tl.store(out_requests + spare, 0, mask=spare < tier)
        tl.store(out_offsets + spare, 0, mask=spare < tier)
        tl.store(out_samples + spare, NO_TOKEN, mask=spare < tier)
    for first in range(batch + request * TAIL, padded_batch + 1, batch * TAIL):
        spare = first + tl.arange(0, TAIL)
        tl.store(out_lengths + spare, 0, mask=spare < padded_batch)
        tl.store(out_starts + spare, used, mask=spare <= padded_batch)


def pack_triton(
    rows: Rows,
    query_offsets: QueryOffsets,
    positions: BatchPositions,
    tokens: Tensor,
    sampled: Tensor,
    grants: Grants,
    width: Tensor,
) -> None:
    batch, chain = tokens.shape
    _pack[(batch,)](
        *rows, *query_offsets, *positions, tokens, sampled, *grants, width,
        positions.anchor.stride(0), positions.table.stride(0),
        len(rows.token), len(query_offsets.length), chain, triton.next_power_of_2(chain + 1),
    )  # fmt: skip


pack = dispatch(pack_triton, pack_torch)
