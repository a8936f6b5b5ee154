"""Widens each request's row of KV slots.

A running request reserves two verify widths past its last token, but at page size 1 SGLang
leaves room for one: near the end of the context it would write into the next request's row.
This goes when SGLang sizes rows by the reserve at every page size.
"""

from sglang.srt.mem_cache.allocation_sizing import get_alloc_reserve_per_decode

from hspark_patches.hooks import Hook


def _headroom(stock: int) -> int:
    return max(stock, get_alloc_reserve_per_decode() + 4)


HOOKS = [
    Hook("srt.mem_cache.allocation_sizing.get_req_to_token_extra_context_len", "after", _headroom)
]
