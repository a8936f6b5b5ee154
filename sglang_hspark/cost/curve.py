"""The step-cost curve, and its file format."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class CostCurve(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The time of a whole step, drafting included. `verify_ms` is linear between its points."""

    base_ms: Milliseconds
    per_request_ms: Milliseconds = 0.0
    per_context_token_ms: Milliseconds = 0.0
    verify_tokens: list[Annotated[int, msgspec.Meta(ge=0)]]
    verify_ms: list[Milliseconds]
    tier_tokens: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 8
    prefill_token_ms: Milliseconds = 0.0

    def __post_init__(self) -> None:
        if not len(self.verify_tokens) == len(self.verify_ms) >= 2:
            raise ValueError("verify_tokens and verify_ms need the same length, at least 2")
        if any(a >= b for a, b in pairwise(self.verify_tokens)):
            raise ValueError("verify_tokens must rise")
        if any(a > b for a, b in pairwise(self.verify_ms)):
            raise ValueError("verify_ms must not fall")
        if self.step_ms(np.array([1]), 1, 0)[0] == 0:
            raise ValueError("a step must take some time, but base_ms is 0")

    @classmethod
    def load(cls, path: str | Path) -> "CostCurve":
        """Raises OSError, or a ValueError that names the field at fault."""
        return msgspec.convert(json.loads(Path(path).expanduser().read_bytes()), cls)

    def step_ms(self, tiers: NDArray[np.int64], requests: int, context: int) -> NDArray[np.float64]:
        """At each of `tiers`, for `requests` that hold `context` tokens between them."""
        rows, ms = self.verify_tokens, self.verify_ms
        beyond = np.maximum(tiers - rows[-1], 0) * (ms[-1] - ms[-2]) / (rows[-1] - rows[-2])
        fixed = self.base_ms + self.per_request_ms * requests + self.per_context_token_ms * context
        return fixed + np.interp(tiers, rows, ms) + beyond


# For a policy whose tiers are dictated, or do not matter.
ANY_CURVE = CostCurve(base_ms=1, verify_tokens=[0, 1], verify_ms=[0, 0])
