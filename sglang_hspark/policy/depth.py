"""How many passes pay, for a drafter that takes a pass a token."""

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.cost.curve import Floats
from sglang_hspark.policy.forecast import ALONE, CHAIN, KEPT, Forecast, Ints
from sglang_hspark.policy.skipping import HOPED_STEPS, LEAST_LOSS, PROBES

HIGHEST_ASK = 0.9999


class Depths:
    """Keeps what the token at each depth of the block has lately saved, beyond its row and beyond
    what the lookup alone would have, for each of the forecast's cases."""

    def __init__(self, gamma: int) -> None:
        self._gains, self._seen = np.zeros((2, Forecast.cases, gamma))  # the first in rows
        self._spare_ms = 0.0

    def observe(self, cases: Ints, asks: NDArray[np.float32], graft: Ints, drafted: int) -> None:
        """Of a step whose blocks had so many tokens. A grafted copy counts for the last."""
        gains = (1 / (1 - asks.clip(max=HIGHEST_ASK)) - 2).clip(min=0)
        added, depth = gains[:, CHAIN] - gains[:, ALONE], np.arange(drafted)
        own = added[:, :drafted] * (depth < graft[:, None])
        own += (added.sum(axis=1) - own.sum(axis=1))[:, None] * (depth == graft[:, None] - 1)
        kinds, kind_of, counts = np.unique(cases, return_inverse=True, return_counts=True)
        means = (kind_of == np.arange(len(kinds))[:, None]) @ own / counts[:, None]
        at = kinds[:, None], depth
        self._seen[at] = seen = self._seen[at].clip(max=KEPT) + counts[:, None]
        self._gains[at] += (means - self._gains[at]) * counts[:, None] / seen

    def passes(self, cases: Ints, free: int, step_ms: Floats, row_ms: float) -> int:
        """`step_ms` is a step's time at each number of passes from 0, and the first `free` tokens
        take none. Only a pass that runs shows what it earns, so an untried one is taken to pay,
        and a little time goes into running them all."""
        depths, pass_ms = slice(free, free + len(step_ms) - 1), np.diff(step_ms)
        saved_ms, seen = self._gains[cases, depths] * row_ms, self._seen[cases, depths]
        hoped_ms = np.maximum(saved_ms, 2 * pass_ms / len(cases))
        earned = np.where(seen < HOPED_STEPS, hoped_ms, saved_ms).sum(axis=0) - pass_ms
        net_ms = np.append(0, earned.cumsum())
        best, most = int(net_ms.argmax()), len(pass_ms)
        if best == most:
            return most
        loss = max(net_ms[best] - net_ms[most], LEAST_LOSS * step_ms[best])
        if self._spare_ms >= loss:
            self._spare_ms -= loss
            return most
        self._spare_ms += PROBES[True] * step_ms[best]
        return best
