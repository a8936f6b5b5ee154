"""Acceptance: keep each chain while it equals the verdicts, and append the result to the history.

A request gains its accepted tokens and one more: the verdict that differed, or the one after
its last granted token. So what it gains is always a prefix of its verdicts. Padding gains nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.allocate import Slots
from hspark_kernels.choose import Chains
from hspark_kernels.common import History, dispatch

CURSOR_RUN = tl.constexpr(8)  # a shorter run is a common phrase, not the text being copied


class Gains(NamedTuple):
    tokens: Tensor  # int64 [batch, chain + 1]; 0 past `length`
    length: Tensor  # int32 [batch]; accepted tokens + 1
    anchor: Tensor  # int64 [batch]; the last of them, which the next step starts from


def settle_torch(tokens: Tensor, slots: Slots, verdicts: Tensor) -> Gains:
    """What chains of `tokens` gain from `verdicts`, int64 [tier]."""
    offset = torch.arange(tokens.shape[1] + 1, device=tokens.device)
    verdict = verdicts[(slots.start[:, None] + offset).clamp(max=len(verdicts) - 1)]
    agreed = (verdict[:, :-1] == tokens) & (offset[:-1] < slots.granted[:, None])
    accepted = agreed.cumprod(-1).sum(-1, keepdim=True).minimum(slots.granted[:, None])
    anchor = verdicts[slots.start + accepted[:, 0]]
    return Gains(verdict * (offset <= accepted), accepted[:, 0].int() + 1, anchor)


def accept_torch(
    history: History, rows: Tensor, chains: Chains, slots: Slots, verdicts: Tensor
) -> Gains:
    """Also updates `history`, whose last chain + 1 columns are scratch."""
    gains = settle_torch(chains.tokens, slots, verdicts)
    width, length = gains.tokens.shape[1], history.length[rows]
    columns = length[:, None] + torch.arange(width, device=rows.device)
    history.tokens[rows[:, None], columns] = gains.tokens.int()
    history.length[rows] = (length + gains.length).clamp(max=history.tokens.shape[1] - width)
    copied = gains.length - 1 - chains.graft
    moved = (copied >= 0) & (chains.match + copied >= CURSOR_RUN.value)
    history.cursor[rows] = torch.where(moved, chains.source + copied, history.cursor[rows])
    history.mark[rows] = torch.where(moved, length + gains.length - 1, history.mark[rows])
    return gains


@triton.jit
def _accept(
    table: tl.tensor,
    lengths: tl.tensor,
    cursors: tl.tensor,
    marks: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    grafts: tl.tensor,
    sources: tl.tensor,
    matches: tl.tensor,
    grants: tl.tensor,
    starts: tl.tensor,
    verdicts: tl.tensor,
    out_tokens: tl.tensor,  # out, and the next two: the fields of Gains
    out_lengths: tl.tensor,
    out_anchors: tl.tensor,
    stride: int,
    capacity: int,
    CHAIN: tl.constexpr,
    WIDTH_LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    row, granted = tl.load(rows + request), tl.load(grants + request)
    length, offset = tl.load(lengths + row), tl.arange(0, WIDTH_LANES)
    verdicts += tl.load(starts + request)
    verdict = tl.load(verdicts + offset, mask=offset <= granted, other=0)
    token = tl.load(tokens + request * CHAIN + offset, mask=offset < granted, other=0)
    accepted = tl.min(tl.where(verdict != token, tl.minimum(offset, granted), granted))

    gained = tl.where(offset <= accepted, verdict, 0)
    tl.store(out_tokens + request * (CHAIN + 1) + offset, gained, mask=offset <= CHAIN)
    tl.store(out_lengths + request, accepted + 1)
    tl.store(out_anchors + request, tl.load(verdicts + accepted))
    tl.store(table + row * stride + length + offset, gained.to(tl.int32), mask=offset <= CHAIN)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(lengths + row, tl.minimum(length + accepted + 1, capacity - CHAIN - 1))
    copied = accepted - tl.load(grafts + request)
    moved = (copied >= 0) & (tl.load(matches + request) + copied >= CURSOR_RUN)
    tl.store(cursors + row, tl.load(sources + request) + copied, mask=moved)
    tl.store(marks + row, length + accepted, mask=moved)


def accept_triton(
    history: History, rows: Tensor, chains: Chains, slots: Slots, verdicts: Tensor
) -> Gains:
    batch, chain = chains.tokens.shape
    out = Gains(
        verdicts.new_empty(batch, chain + 1),
        slots.granted.new_empty(batch),
        verdicts.new_empty(batch),
    )
    _accept[(batch,)](
        history.tokens, history.length, history.cursor, history.mark, rows,
        chains.tokens, chains.graft, chains.source, chains.match, *slots, verdicts, *out,
        history.table.shape[1], history.tokens.shape[1], chain, triton.next_power_of_2(chain + 1),
    )  # fmt: skip
    return out


accept = dispatch(accept_triton, accept_torch)
