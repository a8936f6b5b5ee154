"""Reserves the KV slots that `worker.reserve` asks for, and takes back those it no longer does.

SGLang keeps two verify widths of slots past a running request's last token. At our width that would
cut concurrency, spill into the next request's part of the slot table near the end of the context,
and abort a request near the end of the pool. This goes when a worker can size each reserve.
"""

from collections.abc import Sequence
from typing import Any

from sglang.srt.utils.common import ceil_align

from sglang_hspark.hooks import Hook
from sglang_hspark.policy.config import BLOCK_ROWS
from sglang_hspark.worker.reserve import reach, set_widths


def _lengths(
    reqs: Sequence[Any], *, page_size: int, reserve: int = 0
) -> tuple[list[int], list[int], int]:
    """Grants held, slots wanted, and the total to add."""
    held = [req.kv.kv_allocated_len for req in reqs]
    wanted = [max(req.kv.kv_allocated_len, ceil_align(reach(req), page_size)) for req in reqs]
    return held, wanted, sum(wanted) - sum(held)


def _any_wait(scheduler: Any) -> bool:
    """On a decode server, requests wait for their slots in queues of their own."""
    held = getattr(scheduler, "disagg_decode_prealloc_queue", None)
    return bool(scheduler.waiting_queue or (held and (held.queue or held.retracted_queue)))


def _fit_to_pool(scheduler: Any, batch: Any) -> None:
    if not (reqs := [req for req in batch.reqs if not req.finished()]):
        return
    stats = scheduler.pool_stats_observer.get_pool_stats()
    free = stats.full_available_size + stats.full_evictable_size
    if stats.is_hybrid_swa:
        free = min(free, stats.swa_available_size + stats.swa_evictable_size)
    others_wait = _any_wait(scheduler) and len(reqs) < scheduler.max_running_requests
    set_widths(reqs, free, others_wait, scheduler.draft_worker.decoder.policy.shape)

    allocator = batch.token_to_kv_pool_allocator
    ends = ((req.kv, ceil_align(reach(req), allocator.page_size)) for req in reqs)
    if surplus := [(kv, end) for kv, end in ends if kv.kv_allocated_len > end + BLOCK_ROWS]:
        allocator.free_group_begin()
        for kv, end in surplus:
            batch.tree_cache.free_kv_row(kv, [(end, kv.kv_allocated_len)])
            kv.kv_allocated_len = end
        allocator.free_group_end()
        batch.batch_is_full = False


HOOKS = [
    Hook("srt.managers.scheduler.Scheduler.update_running_batch", "before", _fit_to_pool),
    Hook("srt.mem_cache.allocation_sizing.page_aligned_decode_alloc_lens", "replace", _lengths),
    Hook(
        "srt.managers.schedule_batch.ScheduleBatch._new_tokens_required_next_decode_spec_v2",
        "replace",
        lambda batch, reqs, page_size: _lengths(reqs, page_size=page_size)[2],
    ),
]
