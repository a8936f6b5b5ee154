"""How many passes pay, for a drafter that takes a pass a token."""

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.cost.curve import Floats
from sglang_hspark.policy.forecast import ALONE, CHAIN, FIRST_CHANCE, Forecast, Ints

MEMORY = 100  # steps
GUESSES = 2  # imagined steps, which count beside those that were seen
CASES = Forecast.cases // 2  # a step that drafts and one that does not count as one here
TOKENS, ROWS = range(2)


class Depths:
    """For each of the forecast's cases, the drafts that a request has lately had accepted in a step
    and verified: with no block, and what each depth of the block added.

    Only a pass that runs shows what it adds. As that is forgotten, a depth is guessed to add as
    large a share of the one before as the first does. That is hopeful, so it is tried again.
    """

    def __init__(self, gamma: int) -> None:
        self._sums, self._seen = np.zeros((CASES, 2, gamma + 1)), np.zeros((CASES, 1, gamma + 1))

    def observe(
        self,
        cases: Ints,
        asks: NDArray[np.float32],
        graft: Ints,
        granted: Ints,
        accept_lengths: Ints,
        drafted: int,
    ) -> None:
        """Of a step whose blocks had so many tokens. With fewer than its `graft`, a request would
        have had just those, or the share of its chain's worth that the lookup had alone."""
        worth = (asks / (1 - asks).clip(min=1e-6)).sum(axis=-1)
        alone = (worth[:, ALONE] / worth[:, CHAIN].clip(min=1e-6)).clip(max=1)[:, None, None]
        had, depth = np.stack([accept_lengths - 1, granted], 1)[..., None], np.arange(drafted + 1)
        shorter = np.maximum(np.minimum(had, depth), had * alone)
        added = np.diff(np.where(depth < graft[:, None, None], shorter, had), prepend=0)
        for kept, new in (self._sums, added), (self._seen, 1):
            kept[cases % CASES] *= 1 - 1 / MEMORY
            np.add.at(kept[..., : drafted + 1], cases % CASES, new)

    def passes(self, cases: Ints, free: int, step_ms: Floats, row_ms: float) -> int:
        """The number at which the requests are fastest, by the geometric mean. `step_ms` is a
        step's time without draft rows, at each number from 0. The first `free` tokens take none."""
        sums, seen = self._sums[cases], self._seen[cases] + GUESSES
        means = sums / seen
        guess = np.full((len(cases), 1), FIRST_CHANCE)
        for depth in range(1, free + len(step_ms)):
            means[:, :, depth] += GUESSES * guess / seen[:, :, depth]
            guess = (means[:, TOKENS, depth] * means[:, TOKENS, 1].clip(max=1))[:, None]
        totals = means.cumsum(axis=-1)[..., free : free + len(step_ms)]
        ms = step_ms + row_ms * totals[:, ROWS].sum(axis=0)
        return int(np.argmax(np.log1p(totals[:, TOKENS]).mean(axis=0) - np.log(ms)))
