"""Acceptance: keep each chain while it equals the target tokens, and add to the history.

A request emits its accepted tokens and a bonus token: the target token that differed, or the one
after its last granted token. So it always emits a prefix of its target tokens. Padding emits none.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hspark_kernels.allocate import Grants
from hspark_kernels.choose import Chains
from hspark_kernels.common import History, dispatch

CURSOR_RUN = tl.constexpr(8)  # a shorter run is a common phrase, not the text being copied


class AcceptResult(NamedTuple):
    tokens: Tensor  # int64 [batch, chain + 1]; 0 past `length`
    length: Tensor  # int32 [batch]; the accept length: accepted draft tokens + 1
    bonus_token: Tensor  # int64 [batch]; the last token, which is the next step's anchor


def accept_chains_torch(tokens: Tensor, grants: Grants, target_tokens: Tensor) -> AcceptResult:
    """Checks chains of `tokens` against the `target_tokens`, int64 [tier]."""
    offset = torch.arange(tokens.shape[1] + 1, device=tokens.device)
    target_token = target_tokens[(grants.start[:, None] + offset).clamp(max=len(target_tokens) - 1)]
    agreed = (target_token[:, :-1] == tokens) & (offset[:-1] < grants.granted[:, None])
    accepted = agreed.cumprod(-1).sum(-1, keepdim=True).minimum(grants.granted[:, None])
    bonus_token = target_tokens[grants.start + accepted[:, 0]]
    return AcceptResult(target_token * (offset <= accepted), accepted[:, 0].int() + 1, bonus_token)


def accept_torch(
    history: History, pool_indices: Tensor, chains: Chains, grants: Grants, target_tokens: Tensor
) -> AcceptResult:
    """Also updates `history`, whose last chain + 1 columns are scratch."""
    acceptance = accept_chains_torch(chains.tokens, grants, target_tokens)
    width, length = acceptance.tokens.shape[1], history.length[pool_indices]
    columns = length[:, None] + torch.arange(width, device=pool_indices.device)
    history.tokens[pool_indices[:, None], columns] = acceptance.tokens.int()
    history.length[pool_indices] = (length + acceptance.length).clamp(
        max=history.tokens.shape[1] - width
    )
    copied = acceptance.length - 1 - chains.graft
    moved = (copied >= 0) & (chains.match + copied >= CURSOR_RUN.value)
    history.cursor[pool_indices] = torch.where(
        moved, chains.source + copied, history.cursor[pool_indices]
    )
    history.mark[pool_indices] = torch.where(
        moved, length + acceptance.length - 1, history.mark[pool_indices]
    )
    return acceptance


@triton.jit
def _accept(
    table: tl.tensor,
    lengths: tl.tensor,
    cursors: tl.tensor,
    marks: tl.tensor,
    pool_indices: tl.tensor,
    tokens: tl.tensor,
    grafts: tl.tensor,
    sources: tl.tensor,
    matches: tl.tensor,
    grants: tl.tensor,
    starts: tl.tensor,
    target_tokens: tl.tensor,
    out_tokens: tl.tensor,  # out, and the next two: the fields of AcceptResult
    out_lengths: tl.tensor,
    out_bonus_tokens: tl.tensor,
    stride: int,
    capacity: int,
    CHAIN: tl.constexpr,
    WIDTH_LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    pool_index, granted = tl.load(pool_indices + request), tl.load(grants + request)
    length, offset = tl.load(lengths + pool_index), tl.arange(0, WIDTH_LANES)
    target_tokens += tl.load(starts + request)
    target_token = tl.load(target_tokens + offset, mask=offset <= granted, other=0)
    token = tl.load(tokens + request * CHAIN + offset, mask=offset < granted, other=0)
    accepted = tl.min(tl.where(target_token != token, tl.minimum(offset, granted), granted))

    emitted = tl.where(offset <= accepted, target_token, 0)
    tl.store(out_tokens + request * (CHAIN + 1) + offset, emitted, mask=offset <= CHAIN)
    tl.store(out_lengths + request, accepted + 1)
    tl.store(out_bonus_tokens + request, tl.load(target_tokens + accepted))
    tl.store(
        table + pool_index * stride + length + offset, emitted.to(tl.int32), mask=offset <= CHAIN
    )
    tl.debug_barrier()  # every warp has read the old length
    tl.store(lengths + pool_index, tl.minimum(length + accepted + 1, capacity - CHAIN - 1))
    copied = accepted - tl.load(grafts + request)
    moved = (copied >= 0) & (tl.load(matches + request) + copied >= CURSOR_RUN)
    tl.store(cursors + pool_index, tl.load(sources + request) + copied, mask=moved)
    tl.store(marks + pool_index, length + accepted, mask=moved)


def accept_triton(
    history: History, pool_indices: Tensor, chains: Chains, grants: Grants, target_tokens: Tensor
) -> AcceptResult:
    batch, chain = chains.tokens.shape
    out = AcceptResult(
        target_tokens.new_empty(batch, chain + 1),
        grants.granted.new_empty(batch),
        target_tokens.new_empty(batch),
    )
    _accept[(batch,)](
        history.tokens, history.length, history.cursor, history.mark, pool_indices,
        chains.tokens, chains.graft, chains.source, chains.match, *grants, target_tokens, *out,
        history.table.shape[1], history.tokens.shape[1], chain, triton.next_power_of_2(chain + 1),
    )  # fmt: skip
    return out


accept = dispatch(accept_triton, accept_torch)
