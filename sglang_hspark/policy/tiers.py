"""The row counts that a step may verify. A CUDA graph is captured for each."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = 8192
MOST_PADDING = 0.12  # of a tier, once that is more than one step


@cache
def tiers_up_to(row_cap: int, step: int) -> NDArray[np.int64]:
    """Multiples of `step` that rise as far apart as the padding allows, then `row_cap`."""
    tiers = [step]
    while tiers[-1] < row_cap:
        tiers.append(max(tiers[-1] + step, int(tiers[-1] / (1 - MOST_PADDING)) // step * step))
    return np.minimum(tiers, row_cap)
