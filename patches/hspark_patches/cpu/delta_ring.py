"""Torch stand-ins for gated delta's kernels under --enable-linear-replayssm-spec.

A request's state is its slot of the pool, and then the first `write_pos` rows of its ring, which
begins at `cache_base`. A verify pass writes its rows after those, and as on a GPU drops any that do
not fit. Each goes when SGLang has a torch form of it.
"""

from typing import Any

import torch
from torch import Tensor

from hspark_patches.cpu.gated_delta import gates, query, unit
from hspark_patches.cpu.recurrence import put, recur, steps_of
from sglang_hspark.hooks import Hook


def _folded(own: dict[str, Any], slots: Tensor, counts: Tensor) -> Tensor:
    """[layers, batch, heads, V, K]: each state after `counts` rows of its ring."""
    requests, size = own["replay_indices"], own["g_cache"].shape[-1]
    cells = (own["cache_base"][requests, None] + torch.arange(size)) % size
    rings = own["d_cache"], own["k_cache"], own["g_cache"][..., None]
    used = (torch.arange(size) < counts[:, None])[..., None, None]
    # [layers, batch, rows, heads, V or K or 1]
    d, k, g = (r.transpose(2, 3)[:, requests[:, None], cells].float().where(used, 0) for r in rings)
    total, k = g.sum(2, keepdim=True), k.repeat_interleave(d.shape[3] // k.shape[3], 3)
    added = torch.einsum("lbrhv,lbrhk->lbhvk", d * (total - g.cumsum(2)).exp(), k)
    return own["checkpoint_state"][:, slots] * total[:, :, 0, ..., None].exp() + added


def _verify(*, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **own: Any) -> Tensor:
    slots, requests, starts = (
        own["ssm_state_indices"],
        own["replay_indices"],
        own["query_start_loc"],
    )
    layer = {
        name: own[name][None] for name in ("checkpoint_state", "d_cache", "k_cache", "g_cache")
    }
    held, size = own["write_pos"][requests], own["max_cache_len"]
    (g, beta), k = gates(own["A_log"], a, b, own["dt_bias"]), unit(k)
    out, updates, *_ = recur(query(q), k, v, g, beta, _folded(own | layer, slots, held)[0], starts)
    request, step = steps_of(starts, len(q))
    place, ring = held[request] + step, requests[request]
    fits = (slots[request] >= 0) & (step >= 0) & (place < size)
    cell = ((own["cache_base"][ring] + place) % size).where(fits, -1)
    for name, rows in {"d_cache": updates, "k_cache": k, "g_cache": g[..., 0]}.items():
        put(own[name].transpose(1, 2), [ring, cell], rows)
    return own["out"].copy_(out)


def _advance(*, write_pos: Tensor, is_flush: Tensor, replay_indices: Tensor, **own: Any) -> None:
    """No ring is due to be folded on entry, as `_fold` follows each call."""
    held = write_pos[replay_indices] + own["num_accepted"]
    most = 0 if own["fold_every_commit"] else own["max_cache_len"] - 2 * own["max_spec_len"]
    put(write_pos, [replay_indices], held)
    put(is_flush, [replay_indices], held > most)


def _fold(**own: Any) -> None:
    slots, requests = own["state_batch_indices"], own["replay_indices"]
    pool, held = own["checkpoint_state"].transpose(0, 1), own["write_pos"][requests]
    if (steps := own["mamba_steps_to_track"]) is not None:
        tracked = _folded(own, slots, held - own["accept_lens"] + steps + 1)
        tracks = own["mamba_track_indices"].where((slots >= 0) & (steps >= 0), -1)
        put(pool, [tracks], tracked.transpose(0, 1))
    due = (slots >= 0) & (own["is_flush"][requests] != 0)
    put(pool, [slots.where(due, -1)], _folded(own, slots, held).transpose(0, 1))
    base = (own["cache_base"][requests] + held) % own["g_cache"].shape[-1]
    for name, value in {"cache_base": base, "write_pos": held * 0, "is_flush": held * 0}.items():
        put(own[name], [requests.where(due, -1)], value)


_RING = "kernels.ops.attention.linear.gdn_replayssm_spec_decode"
HOOKS = [
    Hook(f"{_RING}.gdn_replayssm_spec_decode", "replace", _verify),
    Hook(f"{_RING}.commit_gdn_replayssm_spec", "replace", _advance),
    Hook(f"{_RING}.commit_gdn_replayssm_circular", "replace", _fold),
]
