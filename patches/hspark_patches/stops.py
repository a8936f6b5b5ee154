"""Ends a request at the first stop in its chain.

SGLang looks for stop strings in the whole chain before it looks for stop tokens or at the length
limit, so a later stop can beat an earlier one. This goes when it resolves stops by position.
"""

from collections.abc import Callable
from typing import Any

from hspark_patches.hooks import Hook


def _finish_in_order(
    original: Callable[[Any, int], None], req: Any, new_accepted_len: int = 1
) -> None:
    undecided = not req.finished() and req.to_finish is None
    original(req, new_accepted_len)
    if not (undecided and req.finished() and new_accepted_len > 1):
        return
    # Once a request: go over its last chain again a token at a time, as plain decoding would.
    chain, grammar = req.output_ids[-new_accepted_len:], req.grammar
    del req.output_ids[-new_accepted_len:]
    req.finished_reason = req.finished_len = None
    for count, token in enumerate(chain, start=1):
        req.output_ids.append(token)
        if not req.finished():
            req.grammar = grammar if count == len(chain) else None  # it has seen them all
            original(req, 1)
            req.finished_len = len(req.output_ids)
    req.grammar = grammar


HOOKS = [Hook("srt.managers.schedule_batch.Req.update_finish_state", "around", _finish_in_order)]
