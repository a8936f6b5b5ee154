"""How many rows each request may have in a step, and so how many KV slots it holds ahead.

The host's length lags by a step, so a request holds slots for two: the one in flight and the next.
At the full width that is 512 slots, which must never keep another request from running. So chains
are wide on slots that nobody wants, and give them back once somebody does. Only a request that
is copying keeps its share, as it will soon have filled it.
"""

from collections.abc import Sequence
from typing import Any

from sglang_hspark.policy.config import BLOCK_ROWS
from sglang_hspark.policy.policy import Shape

SHARE_OF_SPARE = 0.5  # that chains may hold
FADING = 0.75  # of a request's count of copied tokens, from step to step


def token_limit(req: Any) -> int:
    """The scheduler has already cut `max_new_tokens` to fit the context and the pool."""
    return len(req.origin_input_ids) + req.sampling_params.max_new_tokens


def note_copied(req: Any, tokens: float) -> None:
    req.hspark_copied = FADING * getattr(req, "hspark_copied", 0) + tokens


def set_widths(reqs: Sequence[Any], free: int, others_wait: bool, shape: Shape) -> None:
    """For the next step, given the KV slots that are `free`."""
    # Even verification writes every row, whether it holds a token or not.
    block, full = max(shape.widths, default=shape.gamma + 1), shape.chain + 1
    narrow = min(max(BLOCK_ROWS, block), full)
    ahead = sum(req.kv.kv_allocated_len - req.kv.kv_committed_len for req in reqs)
    spare = max(free + ahead - 2 * narrow * len(reqs), 0)
    wide = min(narrow + int(spare * SHARE_OF_SPARE / (2 * len(reqs))), full)
    for req in reqs:
        copying = getattr(req, "hspark_copied", 0) >= narrow - 1
        req.hspark_width = wide if copying or not others_wait else narrow
        req.hspark_furthest = token_limit(req) + block  # only the block goes past the limit


def set_one_row(reqs: Sequence[Any]) -> None:
    """For a mixed chunk."""
    for req in reqs:
        req.hspark_width, req.hspark_furthest = 1, token_limit(req) + 1


def take_widths(reqs: Sequence[Any]) -> list[int]:
    """For the step that is about to be in flight."""
    for req in reqs:
        req.hspark_width_in_flight = req.hspark_width
    return [req.hspark_width for req in reqs]


def reach(req: Any) -> int:
    """The slots that it needs."""
    in_flight = getattr(req, "hspark_width_in_flight", 1)
    return min(req.kv.kv_committed_len + in_flight + req.hspark_width, req.hspark_furthest)
