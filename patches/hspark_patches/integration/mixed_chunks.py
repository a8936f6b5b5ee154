"""Readies the running requests for a mixed chunk, in which each gets one token beside a prefill.

They sit the prefill out where SGLang would sample one of them wrongly, as they already do for
logprobs. This goes when a worker can size each reserve, and say which batches may be mixed.
"""

from typing import Any

from sglang.srt.runtime_context import get_schedule

from sglang_hspark.hooks import Hook
from sglang_hspark.options import RECORD
from sglang_hspark.worker.arrivals import can_mix
from sglang_hspark.worker.reserve import set_one_row


def _prepare(scheduler: Any, running_batch: Any) -> None:
    if not get_schedule().enable_mixed_chunk or scheduler.chunked_prefill_size is None:
        return
    if scheduler.waiting_queue or scheduler.chunked_req or scheduler.grammar_manager.grammar_queue:
        worker, reqs = scheduler.draft_worker, running_batch.reqs
        # A recording needs a draft for every token, and a recurrent state moves on in our commit.
        apart = worker.options.policy == RECORD or hasattr(
            scheduler.req_to_token_pool, "mamba_pool"
        )
        scheduler.is_mixed_chunk = not apart and all(map(can_mix, reqs))
        set_one_row(reqs)


HOOKS = [Hook("srt.managers.scheduler.Scheduler.get_new_batch_prefill", "before", _prepare)]
