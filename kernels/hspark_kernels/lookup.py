"""Lookup: for every graft, the earlier place in the history that best continues it.

One scan serves all grafts. A match of history + block[:j] that ends at position e is a match of
history + block[:j - 1] that ends at e - 1, grown by a token or broken. The scan ranks matches by
length up to SCAN_DEPTH and then by nearness to the cursor; only the winner is measured in full.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import NO_TOKEN, History, dispatch

SHORTEST_MATCH = tl.constexpr(2)
SCAN_DEPTH = tl.constexpr(32)
LONGEST_MATCH = tl.constexpr(256)
BEHIND = tl.constexpr(4)  # edits move forward: a step back from the cursor counts this many ahead

# A rank packs (match length, nearness, source) into an int64, so one maximum picks the winner.
SOURCE_BITS = tl.constexpr(24)
MATCH_SHIFT = tl.constexpr(52)
LONGEST_HISTORY = tl.constexpr(2**SOURCE_BITS.value - 1)
NEAREST = tl.constexpr(BEHIND.value * LONGEST_HISTORY.value)

BLOCK = tl.constexpr(512)
MOST_SPLITS = tl.constexpr(128)


class Candidates(NamedTuple):
    tokens: Tensor  # int64 [batch, grafts, chain]; NO_TOKEN with no match, or past the limit
    source: Tensor  # int32 [batch, grafts]; the history position that the copy starts from
    match: Tensor  # int32 [batch, grafts]; tokens that match before it, 0 if there is no copy


def lookup_torch(
    history: History, rows: Tensor, block: Tensor, chain: int, span: int
) -> Candidates:
    """`rows` is int64 [batch], `block` int64 [batch, gamma]; no history is longer than `span`."""
    gamma, depth = block.shape[1], SCAN_DEPTH.value
    length, cursor = history.length[rows, None].long(), history.cursor[rows, None]
    graft = torch.arange(gamma + 1, device=rows.device)
    text = F.pad(history.tokens[:, :span].index_select(0, rows), (0, gamma))
    text.scatter_(1, length + graft[:-1], block.int())

    def read(at: Tensor) -> Tensor:
        return text.gather(1, at.clamp(0, span + gamma - 1).flatten(1)).view(at.shape)

    end = torch.arange(span, device=rows.device)
    back = torch.arange(depth, 0, -1, device=rows.device)
    before = F.pad(text, (depth, 0)).unfold(1, span, 1)[:, :depth]  # [batch, back, end]
    differs = before != read(length - back)[..., None]
    match = depth - (differs * (depth + 1 - back[:, None]).byte()).amax(1)
    matches = [match.minimum(end)]
    for token in block.T:
        matches.append(F.pad((matches[-1] + 1) * (text[:, :span] == token[:, None]), (1, -1)))
    match = torch.stack(matches, dim=1).clamp_(max=depth)
    nearness = torch.minimum(cursor - end, (end - cursor) * BEHIND.value) + NEAREST.value
    rank = match << MATCH_SHIFT.value | (nearness << SOURCE_BITS.value | end)[:, None]
    best = (rank * (end < length)[:, None]).amax(-1)
    found = (best >> MATCH_SHIFT.value >= SHORTEST_MATCH.value)[..., None]
    source = (best[..., None] & LONGEST_HISTORY.value) * found

    tip = (length + graft)[..., None]
    back = torch.arange(1, LONGEST_MATCH.value + 1, device=rows.device)
    match = ((read(source - back) == read(tip - back)) & (back <= source)).cumprod(-1).sum(-1)

    offset = torch.arange(chain, device=rows.device)
    copied = offset - graft[:, None]
    tokens = read(torch.where(copied < 0, tip + copied, source + copied % (tip - source)))
    room = history.limit[rows, None, None] - length[..., None] - 1
    tokens = torch.where((found | (copied < 0)) & (offset < room), tokens, NO_TOKEN.value)
    return Candidates(tokens.long(), source[..., 0].int(), match.int())


@triton.jit
def _scan(
    table: tl.tensor,
    lengths: tl.tensor,
    cursors: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    ranks: tl.tensor,  # out: int64 [batch, splits, GRAFT_LANES]
    capacity: int,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
) -> None:
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = tl.load(rows + request)
    text, length, cursor = table + row * capacity, tl.load(lengths + row), tl.load(cursors + row)
    grafts = tl.arange(0, GRAFT_LANES)
    best = tl.zeros([GRAFT_LANES], tl.int64)
    # A lane follows one match through the grafts, so some start before the history does.
    first = split * BLOCK - GAMMA
    while first < length:
        end = first + tl.arange(0, BLOCK)
        unbroken = end < length
        match = tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(1, SCAN_DEPTH + 1):
            inside = (end >= back) & (end < length)
            wanted = tl.load(text + length - back, mask=length >= back)
            unbroken &= inside & (tl.load(text + end - back, mask=inside) == wanted)
            match += unbroken.to(tl.int32)
        for graft in tl.static_range(GAMMA + 1):
            if graft > 0:
                inside = (end >= 0) & (end < length)
                wanted = tl.load(blocks + request * GAMMA + graft - 1).to(tl.int32)
                grown = inside & (tl.load(text + end, mask=inside) == wanted)
                match = tl.where(grown, tl.minimum(match + 1, SCAN_DEPTH), 0)
                end += 1
            nearness = tl.minimum(cursor - end, (end - cursor) * BEHIND) + NEAREST
            rank = match.to(tl.int64) << MATCH_SHIFT | nearness.to(tl.int64) << SOURCE_BITS | end
            rank = tl.max(tl.where((match >= SHORTEST_MATCH) & (end < length), rank, 0))
            best = tl.where(grafts == graft, tl.maximum(best, rank), best)
        first += splits * BLOCK
    tl.store(ranks + (request * splits + split) * GRAFT_LANES + grafts, best)


@triton.jit
def _read(
    text: tl.tensor, length: tl.tensor, block: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Tokens of the history followed by the block."""
    past = tl.load(text + at, mask=mask & (at < length), other=NO_TOKEN)
    drafted = tl.load(block + at - length, mask=mask & (at >= length), other=NO_TOKEN)
    return tl.where(at < length, past.to(tl.int64), drafted)


@triton.jit
def _copy(
    table: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,  # out, and the next two: the fields of Candidates
    sources: tl.tensor,
    matches: tl.tensor,
    capacity: int,
    splits: int,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
) -> None:
    request, graft = tl.program_id(0), tl.program_id(1)
    row = tl.load(rows + request)
    text, length, block = table + row * capacity, tl.load(lengths + row), blocks + request * GAMMA
    split = tl.arange(0, MOST_SPLITS)
    ranks += (request * splits + split) * GRAFT_LANES + graft
    best = tl.max(tl.load(ranks, mask=split < splits, other=0))
    source, tip = (best & LONGEST_HISTORY).to(tl.int32), length + graft

    back = tl.arange(0, LONGEST_MATCH) + 1
    inside = back <= source
    there = _read(text, length, block, source - back, inside)
    here = _read(text, length, block, tip - back, inside)
    match = tl.min(tl.where(inside & (there == here), LONGEST_MATCH, back - 1))

    # A copy that reaches the tip goes on into its own start, which continues a repeating text.
    offset = tl.arange(0, CHAIN_LANES)
    copied = offset - graft
    at = tl.where(copied < 0, tip + copied, source + tl.maximum(copied, 0) % (tip - source))
    offered = ((best > 0) | (copied < 0)) & (offset < tl.load(limits + row) - length - 1)
    candidate = request * (GAMMA + 1) + graft
    token = _read(text, length, block, at, offered)
    tl.store(tokens + candidate * CHAIN + offset, token, mask=offset < CHAIN)
    tl.store(sources + candidate, source)
    tl.store(matches + candidate, match)


def lookup_triton(
    history: History, rows: Tensor, block: Tensor, chain: int, span: int
) -> Candidates:
    (batch, gamma), capacity = block.shape, history.tokens.shape[1]
    splits = min(triton.cdiv(span + gamma, BLOCK.value), MOST_SPLITS.value)
    graft_lanes = triton.next_power_of_2(gamma + 1)
    ranks = rows.new_empty(batch, splits, graft_lanes)
    _scan[batch, splits](
        history.tokens, history.length, history.cursor, rows, block, ranks,
        capacity, gamma, graft_lanes,
    )  # fmt: skip
    out = Candidates(
        block.new_empty(batch, gamma + 1, chain),
        history.length.new_empty(batch, gamma + 1),
        history.length.new_empty(batch, gamma + 1),
    )
    _copy[batch, gamma + 1](
        history.tokens, history.length, history.limit, rows, block, ranks, *out,
        capacity, splits, gamma, graft_lanes, chain, triton.next_power_of_2(chain),
    )  # fmt: skip
    return out


lookup = dispatch(lookup_triton, lookup_torch)
