"""Plain torch for FlashAttention's prebuilt kernel, which a bundle lacks. With it, SGLang's own
`fa3` backend runs beside our graphs. It is for tests alone, so that no benchmark can time it."""

import sys
from types import SimpleNamespace

import torch


def flash_attn_with_kvcache(q, k_cache, v_cache, *args, **options):
    """Gives NaN where the kernel would write nothing."""
    cache_seqlens, _, _, page_table, cu_seqlens_q, _, max_seqlen_q = args[5:12]
    scale, causal = args[16:18]
    row = torch.arange(len(q), device=q.device, dtype=torch.int32)
    request = (torch.searchsorted(cu_seqlens_q, row, right=True) - 1).clamp(max=len(page_table) - 1)
    written = (row < cu_seqlens_q[-1]) & (row - cu_seqlens_q[request] < max_seqlen_q)
    ahead = (cu_seqlens_q[request + 1] - 1 - row) * causal
    k, v = (cache[page_table[request]].flatten(1, 2) for cache in (k_cache, v_cache))
    seen = torch.arange(k.shape[1], device=q.device) < (cache_seqlens[request] - ahead)[:, None]
    scores = torch.einsum("rhgd,rkhd->rhgk", q.unflatten(1, (k.shape[2], -1)), k).float()
    weights = (scores * scale).where(seen[:, None, None], -torch.inf).softmax(-1)
    out = torch.einsum("rhgk,rkhd->rhgd", weights.to(v.dtype), v.where(seen[..., None, None], 0))
    out = out.flatten(1, 2).where(written[:, None, None], torch.nan)
    return out if options.get("out") is None else options["out"].copy_(out)


def install_where_missing():
    import sgl_kernel

    if sgl_kernel.common_ops is None:
        sys.modules["sgl_kernel.flash_attn"] = SimpleNamespace(
            flash_attn_with_kvcache=flash_attn_with_kvcache,
            flash_attn_varlen_func=None,
            get_scheduler_metadata=None,
        )
