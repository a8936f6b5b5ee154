"""Hands a request from a prefill server to our worker on a decode server.

There SGLang starts it without a word to the worker. And under EAGLE it sends the drafter's state
along, which we keep by pool index, so a request's first draft there is only a guess. This goes when
a worker is told of each new request, and packs its own state.
"""

from typing import Any

from sglang.srt.speculative.dflash_disaggregation import build_dflash_disagg_draft_input

from sglang_hspark.hooks import Hook
from sglang_hspark.worker.arrivals import note_handed_over


def _take_over(algorithm: Any, batch: Any, *args: Any) -> Any:
    for req in batch.reqs:
        note_handed_over(req)
    return build_dflash_disagg_draft_input(batch, *args)


def _send_no_state(buffers: Any, req: Any) -> None:
    req.hidden_states_tensor = None


_ALGORITHM = "srt.speculative.spec_info.SpeculativeAlgorithm"
HOOKS = [
    Hook(f"{_ALGORITHM}.build_disagg_draft_input", "replace", _take_over),
    Hook("srt.disaggregation.utils.MetadataBuffers.set_buf", "before", _send_no_state),
]
