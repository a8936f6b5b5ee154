"""Torch stand-ins for the kernels of gated delta layers, and the others that Qwen3.5 launches.

Each goes when SGLang has a torch form of it.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from sglang.kernels.ops.attention.fla.chunk_delta_h import CHUNK_SIZE
from sglang.kernels.ops.attention.triton_gdn_fused_proj import qwen3_5_gdn_prefill_projection_views
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from torch import Tensor

from hspark_patches.cpu.recurrence import put, recur, steps_of
from sglang_hspark.hooks import Hook

TritonGDNKernel.supports_packed_decode = False  # so a decode step is a verify pass of one row


def unit(x: Tensor) -> Tensor:
    return x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def query(q: Tensor) -> Tensor:
    return unit(q) * q.shape[-1] ** -0.5


def gates(
    log_rate: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, least: float | None = None
) -> tuple[Tensor, Tensor]:
    """The logarithm of each row's decay [rows, heads, K or 1], and its beta [rows, heads]."""
    heads = log_rate.numel()
    dt = (a.float().reshape(-1, dt_bias.numel()) + dt_bias.flatten()).unflatten(1, (heads, -1))
    rate = log_rate.reshape(heads, 1).exp()
    g = -rate * F.softplus(dt) if least is None else least * (rate * dt).sigmoid()
    return g, b.float().reshape(-1, heads).sigmoid()


def _prompt_gates(*args: Any) -> tuple[Tensor, Tensor]:
    g, beta = gates(*args)
    return g[None, ..., 0], beta[None]


def run_prompts(
    *, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **own: Any
) -> tuple[Tensor, None, Tensor]:
    """Also gives the state before each chunk. SGLang never reads that of a request's first."""
    pool, slots, starts = own["initial_state"], own["initial_state_indices"], own["cu_seqlens"]
    chunks = torch.cat([torch.arange(*ends, CHUNK_SIZE) for ends in pairwise(starts.tolist())])
    out, _, last, before = recur(
        query(q[0]),
        unit(k[0]),
        v[0],
        torch.atleast_3d(g[0]),
        beta[0],
        pool[slots],
        starts,
        chunks - 1,
    )
    if own.get("inplace_update", True):
        put(pool, [slots], last)
    return out.to(v.dtype)[None], None, before[None]


def _run_step(*, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **own: Any) -> Tensor:
    pool, starts = own["initial_state_source"], own["cu_seqlens"]
    slots, rows = own["initial_state_indices"][: len(starts) - 1], q.shape[1]
    g, beta = gates(own["A_log"], a, b, own["dt_bias"], own.get("lower_bound"))
    copies = own.get("intermediate_states_buffer")
    wanted = None if copies is None else torch.arange(rows)
    out, _, last, each = recur(query(q[0]), unit(k[0]), v[0], g, beta, pool[slots], starts, wanted)
    if not own.get("disable_state_update"):
        put(pool, [slots], last)
    request, step = steps_of(starts, rows)
    if copies is not None:
        put(copies, [own["intermediate_state_indices"][request], step], each)
    if own.get("cache_ring"):  # KDA's, which keeps the inputs
        cell = step.where(step < own["replayssm_g"].shape[2], -1)
        for name, inputs in {"rawk": k[0], "rawv": v[0], "g": g, "beta": beta}.items():
            put(own[f"replayssm_{name}"].transpose(1, 2), [slots[request], cell], inputs)
    return out.to(v.dtype)[None]


def gated_norm(
    *, x: Tensor, weight: Tensor, z: Tensor, eps: float, activation: str, **unused: Any
) -> Tensor:
    gate = z.float().sigmoid() if activation == "sigmoid" else F.silu(z.float())
    return (F.rms_norm(x.float(), weight.shape, weight.float(), eps) * gate).to(x.dtype)


def _sigmoid_mul(x: Tensor, gate: Tensor, inplace: bool = False) -> Tensor:
    return x * gate.reshape(x.shape).sigmoid()


_OPS = "kernels.ops.attention"
HOOKS = [
    Hook(f"{_OPS}.linear.fused_gdn_gating.fused_gdn_gating", "replace", _prompt_gates),
    Hook(f"{_OPS}.fla.chunk.chunk_gated_delta_rule", "replace", run_prompts),
    Hook(
        f"{_OPS}.linear.fused_sigmoid_gating_recurrent.fused_sigmoid_gating_delta_rule_update",
        "replace",
        _run_step,
    ),
    Hook(f"{_OPS}.fla.layernorm_gated.rms_norm_gated", "replace", gated_norm),
    Hook(
        f"{_OPS}.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat_contiguous",
        "replace",
        qwen3_5_gdn_prefill_projection_views,
    ),
    Hook("kernels.ops.elementwise.elementwise.fused_sigmoid_mul", "replace", _sigmoid_mul),
]
