"""The host's half of a step: how many rows to verify, and what a slot must yield."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.forecast import SAVINGS
from sglang_hspark.policy.tiers import tiers_up_to

LONG_GRANT = 128  # a row's time is averaged up to so many rows a request
MOST_OVERHEAD = 2000  # rows; a flat curve would give no end to it

_INCREMENTS = np.diff(SAVINGS, prepend=np.float32(0))


class Costs(NamedTuple):
    """What a request's step costs before it verifies any row, in rows of `row_ms`."""

    row_ms: float
    overhead: float
    per_context_token: float


def costs_of(curve: CostCurve, batch: int, row_cap: int) -> Costs:
    rows = max(min(batch * LONG_GRANT, row_cap), batch + curve.tier_tokens)
    least, most = curve.step_ms(np.array([batch, rows]), batch, 0).tolist()
    row_ms = max((most - least) / (rows - batch), least / batch / MOST_OVERHEAD, 1e-9)
    return Costs(row_ms, max(least / batch / row_ms - 1, 0), curve.per_context_token_ms / row_ms)


def tier_and_price(
    demand: NDArray[np.float32],
    curve: CostCurve,
    batch: int,
    context: int,
    row_cap: int,
    row_ms: float | None,
) -> tuple[int, float]:
    """For the scenarios of a batch's `demand`, whose slots go to its highest bids.

    With `row_ms`, bids are savings in rows. The best tier saves most beyond its own time, and a
    slot must save a row. Without, they are survivals. The best tier has the highest goodput, and
    a slot must yield that goodput x the slot's time.
    """
    step = curve.tier_tokens
    tiers = tiers_up_to(max(row_cap, batch), step)
    tiers = tiers[tiers.searchsorted(batch) : tiers.searchsorted(batch + int(demand.max())) + 1]
    slots = (tiers - batch).astype(np.float32)[:, None, None]
    gain = (np.minimum(demand, slots) @ _INCREMENTS).sum(axis=1) / len(demand)
    step_ms = curve.step_ms(tiers, batch, context)
    if row_ms is not None:
        return int(tiers[(gain * row_ms - step_ms).argmax()]), 1.0
    goodput = (batch + gain) / step_ms
    best = goodput.argmax()
    slot_ms = (curve.step_ms(tiers[best] + step, batch, context) - step_ms[best]) / step
    return int(tiers[best]), float(min(goodput[best] * slot_ms, 1.0))
