"""A cost curve from a few timed steps."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.cost.curve import ANY_CURVE, CostCurve

TIER_TOKENS = 4
ROWS = (1, 4, 16, 64, 256, 1024, 4096)
CROWD_ROWS = 4  # each, in the batch that shows what one more request costs
ROUNDS = 3


def measure_curve(
    time_step: Callable[[int, int], float], tiers: NDArray[np.int64], width: int, most_requests: int
) -> CostCurve:
    """`time_step(requests, tier)` runs a step and gives its milliseconds, for any of `tiers`.

    A request fills at most `width` rows. Each shape keeps its fastest of a few interleaved
    rounds: the first pays for compiling, and a stall hits one round only.
    """
    tiers = tiers[tiers <= width * most_requests]
    rows = np.unique(tiers.take(tiers.searchsorted(ROWS), mode="clip"))
    if len(rows) == 1:  # a single tier leaves nothing to choose
        return ANY_CURVE
    requests, middle = -(-rows // width), len(rows) // 2
    crowd = min(max(int(rows[middle]) // CROWD_ROWS, int(requests[middle])), most_requests)
    shapes = [*zip(requests.tolist(), rows.tolist(), strict=True), (crowd, int(rows[middle]))]
    *ms, crowded = np.min([[time_step(*shape) for shape in shapes] for _ in range(ROUNDS)], axis=0)
    per_request = max(crowded - ms[middle], 0.0) / max(crowd - requests[middle], 1)
    # Noise can only add time, so a wider step that ran faster corrects the narrower ones.
    alone = np.minimum.accumulate((ms - per_request * requests)[::-1])[::-1].clip(min=1e-3)
    return CostCurve(
        base_ms=round(float(alone[0]), 3),
        per_request_ms=round(float(per_request), 3),
        verify_tokens=rows.tolist(),
        verify_ms=(alone - alone[0]).round(3).tolist(),
        tier_tokens=TIER_TOKENS,
    )
