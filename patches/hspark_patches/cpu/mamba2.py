"""Torch stand-ins for Mamba2's kernels. Each goes when SGLang has a torch form of it."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.mamba import mamba
from torch import Tensor

from hspark_patches.cpu.recurrence import put, recur
from hspark_patches.cpu.recurrent import convolve_prompts, convolve_step
from sglang_hspark.hooks import Hook

# It binds these only for the devices that it knows.
mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = convolve_prompts
mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = convolve_step


def _scan(
    x: Tensor, dt: Tensor, rate: Tensor, k: Tensor, q: Tensor, skip: Tensor, *requests: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` is [rows, heads, size], `dt` [rows, heads], and `rate` and `skip` [heads]."""
    dt = F.softplus(dt.float())[..., None]
    out, _, last, kept = recur(q, k, x * dt, dt * rate[:, None], None, *requests)
    return out + x * skip[:, None], last, kept


def _run_prompts(
    x: Tensor, dt: Tensor, rate: Tensor, k: Tensor, q: Tensor, **own: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the states before the batch's chunks, each request's last, and those to track."""
    starts, initial, ends = own["cu_seqlens"], own["initial_states"], own["track_end_locs"]
    if initial is None:
        initial = x.new_zeros(len(starts) - 1, *x.shape[2:], k.shape[-1])
    chunks = torch.arange(0, x.shape[1], own["chunk_size"])
    wanted = (chunks if ends is None else torch.cat([chunks, ends])) - 1
    dt = dt[0] + own["dt_bias"]
    out, last, kept = _scan(x[0], dt, rate, k[0], q[0], own["D"], initial, starts, wanted)
    own["out"].copy_(out)
    return kept[None, : len(chunks)], last.to(own["state_dtype"]), kept[None, len(chunks) :]


def _run_step(
    pool: Tensor,
    x: Tensor,
    dt: Tensor,
    rate: Tensor,
    k: Tensor,
    q: Tensor,
    skip: Tensor,
    **own: Any,
) -> None:
    """A head's values come repeated along its size. A verify pass has [batch, rows] first."""
    slots, copies = own["state_batch_indices"], own.get("intermediate_states_buffer")
    x, dt, k, q = (rows.flatten(0, -3) for rows in (x, dt + own["dt_bias"], k, q))
    width = len(x) // len(slots)
    starts, wanted = (
        torch.arange(len(slots) + 1) * width,
        torch.arange(len(x) * (copies is not None)),
    )
    out, last, each = _scan(
        x, dt[..., 0], rate[:, 0, 0], k, q, skip[:, 0], pool[slots], starts, wanted
    )
    own["out"].copy_(out.view_as(own["out"]))
    if not own.get("disable_state_update"):
        put(pool, [slots], last)
    if copies is not None:
        place = own["intermediate_state_indices"].where(slots >= 0, -1)
        put(copies[:, :width], [place], each.unflatten(0, (-1, width)))


_OPS = "kernels.ops.mamba.triton_ops"
HOOKS = [
    Hook(f"{_OPS}.ssd_combined.mamba_chunk_scan_combined", "replace", _run_prompts),
    Hook(f"{_OPS}.ssu_dispatch.selective_state_update", "replace", _run_step),
]
