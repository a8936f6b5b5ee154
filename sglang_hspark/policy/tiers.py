"""The row counts that a step may verify. A CUDA graph is captured for each."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = 8192
TIERS_TO_DOUBLE = 8  # so padding is under a ninth of a tier, or under one step


@cache
def tiers_up_to(row_cap: int, step: int) -> NDArray[np.int64]:
    """Multiples of `step`, then `row_cap`. They are round, as matrix products are tiled so."""
    tiers = [step]
    while tiers[-1] < row_cap:
        doubled = 2 ** (tiers[-1] // step).bit_length() // 2
        tiers.append(tiers[-1] + step * max(doubled // TIERS_TO_DOUBLE, 1))
    return np.minimum(tiers, row_cap)
