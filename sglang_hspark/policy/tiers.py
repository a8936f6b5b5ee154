"""The row counts that a step may verify. A CUDA graph is captured for each."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = 8192
GRAPH_TIER_ROWS = 8  # between the smallest tiers, where each has a graph
TIERS_TO_DOUBLE = 8  # so padding is under a ninth of a tier, or under one step


@cache
def tiers_up_to(row_cap: int, step: int) -> NDArray[np.int64]:
    """Multiples of `step`, then `row_cap`. They are round, as matrix products are tiled so."""
    tiers = [step]
    while tiers[-1] < row_cap:
        doubled = 2 ** (tiers[-1] // step).bit_length() // 2
        tiers.append(tiers[-1] + step * max(doubled // TIERS_TO_DOUBLE, 1))
    return np.minimum(tiers, row_cap)


def tiers_between(anchors: int, rows: int, row_cap: int, step: int) -> NDArray[np.int64]:
    """From the first that holds the `anchors` to the first that holds `rows`. With a `step` of 1
    there are no graphs, so the anchors alone are a tier too."""
    tiers = tiers_up_to(max(row_cap, anchors), step)
    tiers = tiers[tiers.searchsorted(anchors) : tiers.searchsorted(rows) + 1]
    return np.append(anchors, tiers) if step == 1 and tiers[0] > anchors else tiers
