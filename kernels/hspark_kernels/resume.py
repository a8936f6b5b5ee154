"""Resuming: a part of `lookup`, for a request that has a prediction.

A prediction is wrong a token here and there, and a new match would take two steps to form after
each. So a copy that has just broken resumes where it would be by now, give or take a few tokens,
on a match of one token or of none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Places to resume at, the likeliest first: seven slips that need a match, then a blind guess.
SLIPS = (0, -1, 1, -2, 2, -3, 3, 0)
BLIND = tl.constexpr(len(SLIPS) - 1)
RECENT = tl.constexpr(12)  # tokens since the break
WEAK_MATCH = tl.constexpr(8)  # a shorter one gives way; to the blind guess, one of under half
RESUMED_RUN = tl.constexpr(6)  # what the text before the break counts for


def resumption_torch(
    text: Tensor, tip: Tensor, cursor: Tensor, since: Tensor, end: Tensor, match: Tensor
) -> tuple[Tensor, Tensor]:
    """For each graft, a place in `text` before `end`, and 1 to resume there, 2 to do so blindly, or
    0. `since` counts the tokens from the break to the `tip`, and `match` is the scan's best."""
    at = (cursor[:, None] + since)[..., None] + torch.tensor(SLIPS, device=text.device)
    before = text.gather(1, (at - 1).clamp(0, text.shape[1] - 1).flatten(1)).view(at.shape)
    fits = (before == text.gather(1, tip - 1)[..., None]) & (match < WEAK_MATCH.value)[..., None]
    fits[..., -1] = (since == 1) & (2 * match < WEAK_MATCH.value)
    fits &= (at > cursor[:, None, None]) & (at < end[:, None, None])
    any_fits, lane = (fits & (since <= RECENT.value)[..., None]).max(-1)
    return at.gather(2, lane[..., None])[..., 0], any_fits * (1 + (lane == BLIND.value))


@triton.jit
def resumption(
    text: tl.tensor,
    last: tl.tensor,  # the token before the tip
    cursor: tl.tensor,
    since: tl.tensor,
    end: tl.tensor,
    match: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    lane = tl.arange(0, BLIND + 1)
    at = cursor + since + tl.where(lane < BLIND, (lane + 1) // 2 * (1 - lane % 2 * 2), 0)
    near = (since <= RECENT) & (at > cursor) & (at < end)
    matches = (tl.load(text + at - 1, mask=near) == last) & (match < WEAK_MATCH)
    fits = near & tl.where(lane < BLIND, matches, (since == 1) & (match * 2 < WEAK_MATCH))
    slip = tl.min(tl.where(fits, lane, BLIND + 1))
    resumed = (slip <= BLIND).to(tl.int32) + (slip == BLIND).to(tl.int32)
    return tl.sum(tl.where(lane == slip, at, 0)), resumed
