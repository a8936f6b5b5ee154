"""Prompt lookup: for every graft, the earlier place in the history that best continues it.

One scan serves all grafts. A match of history + block[:j] that ends at position e is a match of
history + block[:j - 1] that ends at e - 1, grown by a token or broken. The scan ranks matches by
length up to SCAN_DEPTH and then by nearness to the cursor. The winner is measured in full and
copied from; the runner-up only says how far it would have copied the same.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.common import NO_TOKEN, History, dispatch, opaque
from hspark_kernels.resume import RESUMED_RUN, resumption, resumption_torch

SCAN_DEPTH = tl.constexpr(15)
LONGEST_MATCH = tl.constexpr(256)

# A rank packs (match length, nearness) into an int32, so one maximum picks the winner. Edits move
# forward, so d tokens after the cursor are 2d away, and d before it 8d - 1: that names the source.
MATCH_SHIFT = tl.constexpr(27)
NEAREST = tl.constexpr(2**MATCH_SHIFT.value - 1)
LONGEST_HISTORY = tl.constexpr(2**24 - 2**17)  # leaves room for what lies before 0

# A program is one warp, whose reductions need no barrier. So many of them fill a large card.
BLOCK, PROGRAMS = 64, 8192
MOST_SPLITS = tl.constexpr(512)


class Search(NamedTuple):
    shortest: int = 2  # match that is copied from; from 2 to SCAN_DEPTH
    longest: int = LONGEST_MATCH.value  # match that is told from a longer one
    grafts: bool = True  # else only candidate 0 copies
    cursor: bool = True  # else equal matches go to the earliest


class Candidates(NamedTuple):
    """But for the tokens, int32 [batch, grafts], and 0 where there is no copy."""

    tokens: Tensor  # int64 [batch, grafts, chain]; NO_TOKEN with no match, or past a limit
    source: Tensor  # the history position that the copy starts from
    match: Tensor  # tokens that match before it
    distance: Tensor  # from the cursor to the source
    # The source is 1: before the prompt, 2: in it, 3: in the output; + 4 if resumed, 8 if blindly.
    origin: Tensor
    seconded: Tensor  # 0 without a runner-up, else 1 + the copied tokens that it has too


def _leading(flags: Tensor) -> Tensor:
    """How many of each row's flags are set before the first that is not."""
    countdown = torch.arange(flags.shape[-1], 0, -1, dtype=torch.int16, device=flags.device)
    return flags.shape[-1] - (~flags * countdown).amax(-1).int()


def _best_two(text: Tensor, start: Tensor, length: Tensor, cursor: Tensor, gamma: int) -> Tensor:
    """Ranks [batch, grafts, 2] in `text`, which holds the block and has a margin to its left.
    Only the few positions whose last two tokens hash as a graft's do are looked at."""
    batch, grafts, depth = len(text), gamma + 1, SCAN_DEPTH.value
    tip = length[:, None] + torch.arange(grafts, device=text.device)
    pairs = text[:, :-1].mul(31).add_(text[:, 1:]).bitwise_and_(4095).long()
    wanted = pairs.gather(1, tip - 2)
    sought = text.new_zeros(batch, 4096, dtype=torch.bool).scatter_(1, wanted, True)
    request, end = sought.gather(1, pairs).nonzero().T
    inside = (end >= start[request]) & (end + 2 < length[request])
    hit, graft = ((pairs[request, end, None] == wanted[request]) & inside[:, None]).nonzero().T
    request, end = request[hit], end[hit] + 2

    before = text.unfold(1, depth, 1)
    same = before[request, end - depth] == before[request, tip[request, graft] - depth]
    match = _leading(same.flip(-1)).minimum(end - start[request])
    ahead = end - cursor[request]
    rank = match << MATCH_SHIFT.value | NEAREST.value - torch.maximum(2 * ahead, -8 * ahead - 1)
    candidate, none = request * grafts + graft, rank.new_zeros(batch * grafts)
    best = none.scatter_reduce(0, candidate, rank, "amax")
    second = none.scatter_reduce(0, candidate, rank * (rank < best[candidate]), "amax")
    return torch.stack([best, second], dim=1).view(batch, grafts, 2)


def candidates_of(
    fields: list[Tensor],
    room: int,
    pool_indices: Tensor,
    block: Tensor,
    chain: int,
    options: list[int],
) -> list[Tensor]:
    """Its work follows the data. As an operator it is one opaque launch, like the kernel."""
    shortest, longest, grafts, has_cursor = options
    (batch, gamma), device, margin = block.shape, pool_indices.device, LONGEST_MATCH.value
    state = torch.stack(fields[1:])[:, pool_indices].long()
    start, prompt, length, limit, cursor, mark, width, copies = state
    cursor = cursor if has_cursor else start
    first, last = int(start.min()), int(length.max())
    text = F.pad(
        fields[0][:, room + first : room + last].index_select(0, pool_indices), (margin, gamma)
    )
    zero = margin - first  # the column of position 0
    graft = torch.arange(gamma + 1, device=device)
    tip = (zero + length)[:, None] + graft
    text.scatter_(1, tip[:, :-1], block.int())

    ranks = _best_two(text, zero + start, zero + length, zero + cursor, gamma)
    found = (ranks >> MATCH_SHIFT.value >= shortest) & (graft <= gamma * grafts)[:, None]
    found &= copies[:, None, None] > 0
    away = NEAREST.value - (ranks & NEAREST.value)
    source = cursor[:, None, None] + torch.where(away & 1 == 0, away >> 1, -(away + 1 >> 3))
    resumed = torch.zeros_like(tip)
    if (copies > 1).any():
        since, best = tip - (zero + mark)[:, None], ranks[..., 0] >> MATCH_SHIFT.value
        end = zero + length.where(copies > 1, cursor)
        there, resumed = resumption_torch(text, tip, zero + cursor, since, end, best)
        ousts = ((resumed > 0) & ~(found[..., 0] & (there - zero == source[..., 0])))[..., None]
        source = torch.stack([there - zero, source[..., 0]], -1).where(ousts, source)
        found = torch.stack([resumed > 0, found[..., 0]], -1).where(ousts, found)
    source = source * found

    request, before = torch.arange(batch, device=device)[:, None], text.unfold(1, longest, 1)
    same = before[request, zero + source[..., 0] - longest] == before[request, tip - longest]
    match = _leading(same.flip(-1)).minimum(source[..., 0] - start[:, None])
    match = match + RESUMED_RUN.value * resumed.sign()

    offset = torch.arange(chain, dtype=torch.int32, device=device)
    period = (tip[..., None] - zero - source).int()[..., None]
    at = (zero + source)[..., None] + offset.fmod(period)
    copy, other = text.gather(1, at.flatten(1)).view(at.shape).unbind(2)
    seconded = (1 + _leading(copy == other)) * found[..., 1]

    found, source = found[..., 0], source[..., 0]
    copy = torch.where(found[..., None], copy, NO_TOKEN.value)
    whole = torch.cat([block.int()[:, None].expand(-1, gamma + 1, -1), copy], dim=-1)
    picked = torch.where(offset < graft[:, None], offset, offset + gamma - graft[:, None])
    tokens = whole.gather(2, picked.expand(batch, -1, -1)).long()
    tokens.masked_fill_(offset + 1 >= width.minimum(limit - length)[:, None, None], NO_TOKEN.value)
    origin = 1 + (source >= 0) + (source >= prompt[:, None]) + 4 * resumed
    facts = source, match, source - cursor[:, None], origin, seconded
    return [tokens, *((fact * found).int() for fact in facts)]


_lookup = opaque(candidates_of)


def lookup_torch(
    history: History, pool_indices: Tensor, block: Tensor, chain: int, span: int, search: Search
) -> Candidates:
    """`pool_indices` is int64 [batch], `block` int64 [batch, gamma]. `span`, the most tokens that a
    history is likely to hold, only sizes the kernel's grid."""
    options = [int(option) for option in search]
    return Candidates(
        *_lookup(list(history[:-1]), history.room, pool_indices, block, chain, options)
    )


@triton.jit
def _scan(
    table: tl.tensor,  # at position 0 of the pool's first request
    starts: tl.tensor,
    lengths: tl.tensor,
    cursors: tl.tensor,
    copies: tl.tensor,
    pool_indices: tl.tensor,
    blocks: tl.tensor,
    ranks: tl.tensor,  # out: int32 [batch, GRAFT_LANES, splits, 2]
    stride: int,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
    LAST_GRAFT: tl.constexpr,
    SHORTEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    pool_index = tl.load(pool_indices + request)
    text, cursor = table + pool_index * stride, tl.load(cursors + pool_index)
    start, length = tl.load(starts + pool_index), tl.load(lengths + pool_index)
    grafts = tl.arange(0, GRAFT_LANES)
    best, second = tl.zeros([GRAFT_LANES], tl.int32), tl.zeros([GRAFT_LANES], tl.int32)
    # A lane follows one match through the grafts, so some begin before the history does.
    first = start + split * BLOCK - GAMMA
    scanned = tl.where(tl.load(copies + pool_index) > 0, length, start - GAMMA)
    while first < scanned:
        end = first + tl.arange(0, BLOCK)
        unbroken = end < length
        match = tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(1, SCAN_DEPTH + 1):
            inside = (end - back >= start) & (end < length)
            wanted = tl.load(text + length - back, mask=length - back >= start)
            unbroken &= inside & (tl.load(text + end - back, mask=inside) == wanted)
            match += unbroken.to(tl.int32)
        for graft in tl.static_range(LAST_GRAFT + 1):
            if graft > 0:
                inside = (end >= start) & (end < length)
                wanted = tl.load(blocks + request * GAMMA + graft - 1).to(tl.int32)
                grown = inside & (tl.load(text + end, mask=inside) == wanted)
                match = tl.where(grown, tl.minimum(match + 1, SCAN_DEPTH), 0)
                end += 1
            away = tl.maximum((end - cursor) * 2, (cursor - end) * 8 - 1)
            rank = match << MATCH_SHIFT | (away ^ NEAREST)
            rank = tl.where((match >= SHORTEST) & (end < length), rank, 0)
            top = tl.max(rank)
            under = tl.maximum(tl.max(tl.where(rank < top, rank, 0)), tl.minimum(best, top))
            second = tl.where(grafts == graft, tl.maximum(second, under), second)
            best = tl.where(grafts == graft, tl.maximum(best, top), best)
        first += splits * BLOCK
    ranks += ((request * GRAFT_LANES + grafts) * splits + split) * 2
    tl.store(ranks, best)
    tl.store(ranks + 1, second)


@triton.jit
def _read(
    text: tl.tensor, length: tl.tensor, block: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Tokens of the history followed by the block."""
    past = tl.load(text + at, mask=mask & (at < length), other=NO_TOKEN)
    drafted = tl.load(block + at - length, mask=mask & (at >= length), other=NO_TOKEN)
    return tl.where(at < length, past, drafted.to(tl.int32))


@triton.jit
def _source(rank: tl.tensor, cursor: tl.tensor) -> tl.tensor:
    away = (rank & NEAREST) ^ NEAREST
    return tl.where(rank > 0, cursor + tl.where(away & 1 == 0, away >> 1, -(away + 1 >> 3)), 0)


@triton.jit(do_not_specialize=["splits"])
def _copy(
    table: tl.tensor,  # at position 0 of the pool's first request
    starts: tl.tensor,
    prompts: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    cursors: tl.tensor,
    marks: tl.tensor,
    widths: tl.tensor,
    copies: tl.tensor,
    pool_indices: tl.tensor,
    blocks: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,  # out, and the next five: the fields of Candidates
    sources: tl.tensor,
    matches: tl.tensor,
    distances: tl.tensor,
    origins: tl.tensor,
    seconded: tl.tensor,
    stride: int,
    splits: int,
    GAMMA: tl.constexpr,
    GRAFT_LANES: tl.constexpr,
    CHAIN: tl.constexpr,
    CHAIN_LANES: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    request, graft = tl.program_id(0), tl.program_id(1)
    pool_index = tl.load(pool_indices + request)
    text, block = table + pool_index * stride, blocks + request * GAMMA
    length, cursor = tl.load(lengths + pool_index), tl.load(cursors + pool_index)
    lanes, copying = tl.arange(0, 2 * MOST_SPLITS), tl.load(copies + pool_index)
    ranks += (request * GRAFT_LANES + graft) * splits * 2
    rank = tl.load(ranks + lanes, mask=(lanes < 2 * splits) & (copying > 0), other=0)
    best = tl.max(rank)
    second = tl.max(tl.where(rank < best, rank, 0))
    found, tip = best > 0, length + graft
    source, other = _source(best, cursor), _source(second, cursor)

    last, since = _read(text, length, block, tip - 1, tip > 0), tip - tl.load(marks + pool_index)
    end = tl.where(copying > 1, length, cursor)
    place, resumed = resumption(text, last, cursor, since, end, best >> MATCH_SHIFT)
    ousts = (resumed > 0) & ~(found & (place == source))
    second, other = tl.where(ousts, best, second), tl.where(ousts, source, other)
    found, source = found | ousts, tl.where(ousts, place, source)

    back = tl.arange(0, LONGEST_MATCH) + 1
    inside = found & (source - back >= tl.load(starts + pool_index)) & (back <= LONGEST)
    there = _read(text, length, block, source - back, inside)
    here = _read(text, length, block, tip - back, inside)
    match = tl.min(tl.where(inside & (there == here), LONGEST_MATCH, back - 1))

    # A copy that reaches the tip goes on into its own start, which continues a repeating text.
    offset = tl.arange(0, CHAIN_LANES)
    copy = _read(text, length, block, source + offset % (tip - source), found & (offset < CHAIN))
    rival = _read(text, length, block, other + offset % (tip - other), offset < CHAIN)
    shared = tl.min(tl.where(copy == rival, CHAIN, offset))

    candidate = request * (GAMMA + 1) + graft
    space = tl.minimum(tl.load(widths + pool_index), tl.load(limits + pool_index) - length) - 1
    tokens += candidate * CHAIN
    drafted = tl.load(block + offset, mask=(offset < graft) & (offset < space), other=NO_TOKEN)
    tl.store(tokens + offset, drafted, mask=offset < graft)
    copy = tl.where(graft + offset < space, copy, NO_TOKEN)
    tl.store(tokens + graft + offset, copy.to(tl.int64), mask=graft + offset < CHAIN)
    origin = 1 + (source >= 0).to(tl.int32) + (source >= tl.load(prompts + pool_index)).to(tl.int32)
    tl.store(sources + candidate, source)
    tl.store(matches + candidate, match + tl.where(resumed > 0, RESUMED_RUN, 0))
    tl.store(distances + candidate, tl.where(found, source - cursor, 0))
    tl.store(origins + candidate, tl.where(found, origin + resumed * 4, 0))
    tl.store(seconded + candidate, tl.where(second > 0, shared + 1, 0))


def lookup_triton(
    history: History, pool_indices: Tensor, block: Tensor, chain: int, span: int, search: Search
) -> Candidates:
    (batch, gamma), stride = block.shape, history.table.shape[1]
    splits = min(triton.cdiv(span + gamma, BLOCK), triton.cdiv(PROGRAMS, batch), MOST_SPLITS.value)
    graft_lanes = triton.next_power_of_2(gamma + 1)
    cursor = history.cursor if search.cursor else history.start
    ranks = cursor.new_empty(batch, graft_lanes, splits, 2)
    _scan[batch, splits](
        history.tokens, history.start, history.length, cursor, history.copies,
        pool_indices, block, ranks, stride, gamma, graft_lanes,
        gamma * search.grafts, search.shortest, BLOCK, num_warps=1,
    )  # fmt: skip
    facts = (cursor.new_empty(batch, gamma + 1) for _ in Candidates._fields[1:])
    out = Candidates(block.new_empty(batch, gamma + 1, chain), *facts)
    _copy[batch, gamma + 1](
        history.tokens, history.start, history.prompt, history.length, history.limit, cursor,
        history.mark, history.width, history.copies, pool_indices, block, ranks, *out,
        stride, splits, gamma, graft_lanes, chain, triton.next_power_of_2(chain), search.longest,
    )  # fmt: skip
    return out


lookup = dispatch(lookup_triton, lookup_torch)
