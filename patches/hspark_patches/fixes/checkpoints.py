"""Keeps a recurrent state out of the prefix cache where it does not belong to the cached tokens.

The device moves the state on by every accepted row, though a stop or a grammar may end the request
before the last. SGLang works out which state it holds from the tokens that were kept. This goes
with `stops`, once SGLang counts the rows that a grammar cuts off.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import mamba_track_grid

from sglang_hspark.hooks import Hook


def _rows_past_the_end(req: Any, result: Any, at: int) -> int:
    accepted = result.num_correct_drafts_per_req_cpu[at] + 1
    in_grammar = result.grammar_retained_tokens and result.grammar_retained_tokens[at]
    return (accepted - len(in_grammar) if in_grammar else 0) + getattr(req, "hspark_cut", 0)


def _checkpoint_of_step(
    original: Callable[..., Any], processor: Any, req: Any, batch: Any, result: Any, at: int
) -> tuple[bool, int]:
    """Whether the step wrote one, and of how many tokens."""
    if result.num_correct_drafts_per_req_cpu is None:
        return original(processor, req, batch, result, at)
    after = req.seqlen - 1 + _rows_past_the_end(req, result, at)
    beyond = after % mamba_track_grid(processor.tree_cache.page_size)
    return (
        (True, after - beyond)
        if beyond <= result.num_correct_drafts_per_req_cpu[at]
        else (False, 0)
    )


def _may_cache(original: Callable[..., bool], processor: Any, req: Any, *args: Any) -> bool:
    """With no checkpoints, it is the last state that would be cached."""
    caches_last = (
        processor.tree_cache.supports_mamba() and req.kv.mamba_ping_pong_track_buffer is None
    )
    return not (caches_last and getattr(req, "hspark_cut", 0)) and original(processor, req, *args)


_PROCESSOR = (
    "srt.managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
)
HOOKS = [
    Hook(f"{_PROCESSOR}._mamba_check_track_boundary", "around", _checkpoint_of_step),
    Hook(f"{_PROCESSOR}._mamba_can_cache_finished_req", "around", _may_cache),
]
