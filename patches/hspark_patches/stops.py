"""Cuts a chain at its first stop, before the request takes it in.

SGLang appends the whole chain and then looks for stops by kind, so a later stop can beat an earlier
one. What lies past the stop is also counted as reasoning, and opens a session's next turn. This
goes when SGLang commits a chain a token at a time.
"""

from collections.abc import Callable
from typing import Any

from hspark_patches.hooks import Hook


def _cut_chains(chains: list[list[int]], processor: Any, result: Any, batch: Any) -> None:
    for req, chain in zip(batch.reqs, chains, strict=True):
        if len(chain) > 1 and not (req.finished() or req.is_retracted or req.to_finish):
            kept = _tokens_through_stop(req, chain)
            req.kv.kv_committed_len -= len(chain) - kept
            del chain[kept:]


def _tokens_through_stop(req: Any, chain: list[int]) -> int:
    """Asks SGLang's own check, and leaves the request as it was."""
    before, grammar = len(req.output_ids), req.grammar
    req.grammar = None  # it has seen the whole chain, and has cut it where it ended
    try:
        # One look settles most chains. A regex's anchors depend on where the text ends.
        if not req.sampling_params.stop_regex_strs and not _stops_within(req, chain):
            return len(chain)
        del req.output_ids[before:]
        stops = (n for n, token in enumerate(chain, start=1) if _stops_within(req, [token]))
        return next(stops, len(chain))
    finally:
        del req.output_ids[before:]
        req.grammar = grammar


def _stops_within(req: Any, tokens: list[int]) -> bool:
    req.output_ids.extend(tokens)
    req.update_finish_state(len(tokens), whole=True)
    stopped = req.finished()
    req.finished_reason = req.finished_len = None
    return stopped


def _check_last_token(
    original: Callable[[Any, int], None], req: Any, new_accepted_len: int = 1, whole: bool = False
) -> None:
    """A chain that has been cut can end only at its last token."""
    original(req, new_accepted_len if whole else min(new_accepted_len, 1))


HOOKS = [
    Hook(
        "srt.managers.scheduler_components.batch_result_processor"
        ".SchedulerBatchResultProcessor._resolve_spec_v2_tokens",
        "after",
        _cut_chains,
    ),
    Hook("srt.managers.schedule_batch.Req.update_finish_state", "around", _check_last_token),
]
