"""Torch stand-ins for the kernels that all recurrent layers use: the short convolution, and the
copies of state. SGLang's own backends call them, with chains only. A negative index is padding.

Each goes when SGLang has a torch form of it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hspark_patches.cpu.recurrence import put
from sglang_hspark.hooks import Hook

# A plain decode step pins its mask of the states to track, whatever the platform says.
torch.Tensor.pin_memory = torch.Tensor.clone  # type: ignore[method-assign, assignment]


def convolve_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    *,
    conv_state_indices: Tensor,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """`x` is [batch, channels], or [batch, channels, rows]. As on a GPU, the state moves past all
    the rows even in a verify pass, and only the commit takes it back."""
    inputs = torch.cat([states[conv_state_indices], torch.atleast_3d(x)], dim=2)
    windows = inputs.unfold(2, weight.shape[1], 1).transpose(1, 2)  # [batch, rows, channels, width]
    put(states, [conv_state_indices], windows[:, -1, :, 1:])
    if intermediate_conv_window is not None and intermediate_state_indices is not None:
        place = intermediate_state_indices.where(conv_state_indices >= 0, -1)
        put(intermediate_conv_window[:, : x.shape[2]], [place], windows[..., 1:])
    out = (windows.float() * weight).sum(-1).contiguous()
    out = out if bias is None else out + bias
    return (F.silu(out) if activation else out).to(x.dtype).transpose(1, 2).reshape(x.shape)


def convolve_prompts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    conv_states: Tensor,
    has_initial_state: Tensor | None,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **unused: Any,
) -> Tensor:
    """`x` is [channels, rows]."""
    out, starts = torch.zeros_like(x), query_start_loc.tolist()
    for request, slot in enumerate(cache_indices[: len(starts) - 1, None]):
        if has_initial_state is None or not has_initial_state[request]:
            put(conv_states, [slot], torch.zeros_like(conv_states[:1]))
        own = slice(starts[request], starts[request + 1])
        out[:, own] = convolve_step(
            x[None, :, own], conv_states, weight, bias, activation, conv_state_indices=slot
        )[0]
    return out


def _commit(
    pool: Tensor, copies: Tensor, slots: Tensor, steps: Tensor, requests: Tensor | None = None
) -> None:
    """From `copies` [layers, requests, rows, ...] to `pool` [layers, slots, ...]."""
    requests = torch.arange(len(steps)) if requests is None else requests
    chosen = copies[:, requests, steps].transpose(0, 1)
    put(pool.transpose(0, 1), [slots.where(steps >= 0, -1)], chosen)


def _track(
    conv: Tensor, ssm: Tensor, slots: Tensor, due: Tensor, tracks: Tensor, batch: int, **unused: Any
) -> None:
    for pool in (conv, ssm):
        put(pool, [tracks[:batch].where(due[:batch], -1)], pool[slots[:batch]])


def _track_layers(conv: Tensor, ssm: Tensor, *args: Any, **kwargs: Any) -> None:
    _track(conv.transpose(0, 1), ssm.transpose(0, 1), *args, **kwargs)


_CONV = "kernels.ops.mamba.causal_conv1d_triton"
_STATE = "kernels.ops.mamba.mamba_state_scatter_triton"
HOOKS = [
    Hook(f"{_CONV}.causal_conv1d_fn", "replace", convolve_prompts),
    Hook(f"{_CONV}.causal_conv1d_update", "replace", convolve_step),
    Hook(f"{_STATE}.fused_mamba_state_scatter_with_mask", "replace", _commit),
    Hook(f"{_STATE}.fused_conv_window_scatter_with_mask", "replace", _commit),
    Hook(f"{_STATE}._conv_multi_eligible", "replace", lambda _: False),
    Hook(f"{_STATE}.track_mamba_states_if_needed", "replace", _track),
    Hook(f"{_STATE}.track_mamba_states_all_layers", "replace", _track_layers),
]
