"""Reserves no KV slot that a request can never reach.

SGLang keeps two verify widths of slots past a running request's last token. At our width, near
the end of the context, they would spill into the next request's row of the slot table; near the
end of the pool, the request would be aborted. But chains stop at the request's limit, and only
the drafter's block goes past it. This goes when SGLang bounds the reserve by that limit.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache import allocation_sizing
from sglang.srt.runtime_context import get_spec
from sglang.srt.utils.common import ceil_align

from hspark_patches.hooks import Hook
from sglang_hspark.worker.limit import token_limit

Lengths = tuple[list[int], list[int], int]  # slots held, slots wanted, and the total to add


def _lengths(
    original: Callable[..., Lengths], reqs: Sequence[Any], *, reserve: int, page_size: int
) -> Lengths:
    held, wanted, _ = original(reqs, reserve=reserve, page_size=page_size)
    block = get_spec().speculative_dspark_block_size + 1
    for i, req in enumerate(reqs):
        reach = ceil_align(token_limit(req) + block, page_size)
        wanted[i] = max(held[i], min(wanted[i], reach))
    return held, wanted, sum(wanted) - sum(held)


def _slots_to_add(batch: Any, reqs: Sequence[Any], page_size: int) -> int:
    reserve = allocation_sizing.get_alloc_reserve_per_decode()
    return allocation_sizing.page_aligned_decode_alloc_lens(
        reqs, reserve=reserve, page_size=page_size
    )[2]


HOOKS = [
    Hook("srt.mem_cache.allocation_sizing.page_aligned_decode_alloc_lens", "around", _lengths),
    Hook(
        "srt.managers.schedule_batch.ScheduleBatch._new_tokens_required_next_decode_spec_v2",
        "replace",
        _slots_to_add,
    ),
]
