"""Torch stand-ins for the kernels in which KDA differs from gated delta.

Each goes when SGLang has a torch form of it.
"""

from typing import Any

import torch
from sglang.kernels.ops.attention.fla.chunk_delta_h import CHUNK_SIZE
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from torch import Tensor

from hspark_patches.cpu.gated_delta import gated_norm, gates, run_prompts, unit
from hspark_patches.cpu.recurrence import put, recur
from sglang_hspark.hooks import Hook

TritonKDAKernel.supports_packed_decode = False


def _run_prompts(*, g: Tensor, beta: Tensor, **own: Any) -> Tensor | tuple[Tensor, Tensor]:
    g, beta = gates(own["A_log"], g, beta, own["dt_bias"], own["lower_bound"])
    out, _, before = run_prompts(g=g[None], beta=beta[None], **own)
    if own["track_state"] is not None:
        chunks = (own["cu_seqlens"].diff() + CHUNK_SIZE - 1) // CHUNK_SIZE
        own["track_state"].copy_(before[0, chunks.cumsum(0) - chunks + own["track_chunk_idx"]])
    return (out, before) if own["output_intermediate_states"] else out


def _replay(*, checkpoint_state: Tensor, ssm_state_indices: Tensor, **own: Any) -> None:
    """Under --enable-linear-replayssm-spec: runs the accepted rows again, from their inputs."""
    slots, size = ssm_state_indices, own["max_cache_len"]
    starts = torch.arange(len(slots) + 1) * size
    rings = own["rawk_cache"], own["rawv_cache"], own["gk_cache"], own["beta_cache"]
    ends = [(slots, own["accept_lens"] - 1)]
    if own["mamba_steps_to_track"] is not None:
        ends.append((own["mamba_track_indices"], own["mamba_steps_to_track"]))
    wanted = torch.cat([starts[:-1] + steps for _, steps in ends])
    places = torch.cat([to.where((slots >= 0) & (steps >= 0), -1) for to, steps in ends])
    for pool, *layer in zip(checkpoint_state, *rings, strict=True):
        k, v, g, beta = (ring[slots].transpose(1, 2).flatten(0, 1) for ring in layer)
        put(pool, [places], recur(k, unit(k), v, g, beta, pool[slots], starts, wanted)[3])


def _gated_norm(
    x: Tensor, z: Tensor, weight: Tensor, _: None, activation: str, **own: Any
) -> Tensor:
    return gated_norm(x=x, z=z, weight=weight, activation=activation, **own)


_OPS = "kernels.ops.attention"
HOOKS = [
    Hook(f"{_OPS}.fla.kda.chunk_kda", "replace", _run_prompts),
    Hook(f"{_OPS}.fla.fused_norm_gate.rms_norm_gated", "replace", _gated_norm),
    Hook(
        f"{_OPS}.linear.kda_replayssm_spec_decode.commit_kda_replayssm_spec_all_layers",
        "replace",
        _replay,
    ),
]
