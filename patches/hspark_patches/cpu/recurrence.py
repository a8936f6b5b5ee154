"""The recurrence that gated delta, KDA and Mamba2 share, and a write that skips padding.

Each is one operator, which like a kernel reads lengths and indices that its caller does not know.
"""

from itertools import pairwise

import torch
from torch import Tensor

from hspark_kernels.common import opaque


@opaque
def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    initial: Tensor,
    starts: Tensor,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row decays its request's state by exp(`g`), adds an update at `k`, and reads it at `q`.

    The update is `v`, or with `beta` [rows, heads] that share of what the state lacks of `v`.
    `q` and `k` are [rows, key heads, K], `v` [rows, heads, V], `g` [rows, heads, K or 1], and
    `initial` [batch, heads, V, K]. Rows past the last of `starts` [batch + 1] are padding.

    Gives in float32 each row's output and update, each request's last state, and the state after
    each of the `wanted` rows, which is zero where there is no such row.
    """
    q, k = (own.float().repeat_interleave(v.shape[1] // k.shape[1], 1) for own in (q, k))
    updates, decay = v.to(torch.float32, copy=True), g.float().exp()[:, :, None]
    outputs, last = torch.zeros_like(updates), initial.to(torch.float32, copy=True)
    rows = [] if wanted is None else wanted.tolist()
    kept = dict.fromkeys(rows, torch.zeros_like(last[0]))
    for state, (start, end) in zip(last, pairwise(starts.tolist()), strict=True):
        for row in range(start, end):
            key, update = k[row, :, None], updates[row]
            state *= decay[row]
            if beta is not None:
                update.sub_((state * key).sum(-1)).mul_(beta[row, :, None])
            state.addcmul_(update[..., None], key)
            outputs[row] = (state * q[row, :, None]).sum(-1)
            if row in kept:
                kept[row] = state.clone()
    return (
        outputs,
        updates,
        last,
        torch.stack([kept[row] for row in rows] or [last[0]])[: len(rows)],
    )


@torch.library.custom_op("hspark::put", mutates_args=["pool"])
def put(pool: Tensor, index: list[Tensor], values: Tensor) -> None:
    """`pool[*index] = values`, except where an index is negative."""
    places = torch.stack(torch.broadcast_tensors(*index)).long()
    real = (places >= 0).all(0)
    pool[tuple(places[:, real])] = values[real].to(pool.dtype)


def steps_of(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's request, and its place among that request's rows: -1 for padding."""
    row = torch.arange(rows, dtype=starts.dtype)
    request = torch.searchsorted(starts[1:-1], row, right=True)
    return request, (row - starts[request]).where(row < starts[-1], -1)
