"""The host's half of a step: how many rows to verify, and what a slot is worth."""

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.tiers import tiers_up_to


def tier_and_price(
    survival: NDArray[np.float32], curve: CostCurve, context: int, row_cap: int
) -> tuple[int, float]:
    """The tier of highest goodput for a guess at the batch's survivals [batch, chain].

    The price is what one more slot must yield to keep that goodput: goodput x the slot's time.
    """
    batch, step = len(survival), curve.tier_tokens
    tiers = tiers_up_to(max(row_cap, batch), step)
    tiers = tiers[tiers.searchsorted(batch) : tiers.searchsorted(batch + survival.size) + 1]
    best_first = np.sort(survival, axis=None)[::-1]
    gain = np.concatenate([[0], best_first.cumsum(dtype=np.float64)])
    tokens = batch + gain.take(tiers - batch, mode="clip")
    step_ms = curve.step_ms(tiers, batch, context)
    best = (tokens / step_ms).argmax()
    slot_ms = (curve.step_ms(tiers[best] + step, batch, context) - step_ms[best]) / step
    return int(tiers[best]), float(min(tokens[best] / step_ms[best] * slot_ms, 1.0))


def next_survival(
    survival: NDArray[np.float32], gained: NDArray[np.int32], unbroken: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """A guess at the survivals of the chains that follow these, which `gained` so many tokens.

    A request is taken to look as it last did. But where a copy is `unbroken` its run has grown,
    and as much again in the step still under way: it goes on with the higher chances that lay
    further along its chain.
    """
    chain = survival.shape[1]
    chance = survival[:, 1:] / np.maximum(survival[:, :-1], 1e-30)
    further = np.minimum(np.arange(chain) + 2 * gained[:, None], chain - 1) - 1
    onward = np.take_along_axis(chance, further, axis=1).cumprod(axis=1)
    return np.maximum(survival, onward * unbroken[:, None])
