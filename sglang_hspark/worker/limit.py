"""The length at which a request must end. The policy and the KV reserve have to agree on it."""

from typing import Any


def token_limit(req: Any) -> int:
    """The scheduler has already cut `max_new_tokens` to fit the context and the pool."""
    return len(req.origin_input_ids) + req.sampling_params.max_new_tokens
