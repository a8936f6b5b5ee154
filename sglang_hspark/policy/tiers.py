"""The row counts that a step may verify. A CUDA graph is captured for each."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.policy.config import PolicyConfig

MOST_ROWS = 8192
LEAST_WIDTH = 3  # of a server's widest step, as a Shape's chain has 2 tokens or more
EVEN_WIDTH = 16  # the most rows that even verification gives a request, unless its block needs more
MOST_EVEN_ROWS = 1024  # in a step of that width. A backend's buffers grow with rows x context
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


def tier_of(rows: int, row_cap: int, step: int) -> int:
    """The first that holds the `rows`."""
    return int(tiers_between(rows, rows, row_cap, step)[0])


def even_widths(gamma: int, chain: int, config: PolicyConfig) -> tuple[int, ...]:
    """The rows a request that even verification may take: a block's, and a wider one for copies."""
    copied = min(chain + 1, EVEN_WIDTH) if config.lookup else 0
    return tuple(sorted({gamma + 1, max(copied, gamma + 1, LEAST_WIDTH)}))


def widths_within(widths: Sequence[int], batch: int, rows: int) -> Sequence[int]:
    """Those at which the `batch` fits in so many `rows`, or else the narrowest."""
    return [width for width in widths if batch * width <= rows] or widths[:1]


def even_row_cap(packed_cap: int, requests: int, widths: Sequence[int]) -> int:
    """Whole requests at the widest width. It holds every request at the narrowest."""
    least = -(-requests * widths[0] // widths[-1])
    return max(min(packed_cap, MOST_EVEN_ROWS) // widths[-1], least) * widths[-1]
