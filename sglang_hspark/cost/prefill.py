"""Learns what a prefill costs. No plan depends on that, but a replay's clock does.

A pass has a fixed cost, a cost for each new token, and attention. The curve already knows how
attention grows with rows and context, sliding window and all, so one factor scales it.
"""

from collections import deque
from collections.abc import Sequence

import msgspec
import numpy as np

from sglang_hspark.cost.curve import CostCurve, Floats, Load
from sglang_hspark.cost.learner import PLAUSIBLE_MS, say_of
from sglang_hspark.cost.measure import LONG, LONGER, SHORT, least_squares
from sglang_hspark.cost.terms import rounded

KEPT = 128  # the latest passes
FEWEST = 5  # passes, among which a median can tell a stall. The first ones compile kernels
STALL = 4.0  # times the usual ratio to the expected time
ROUNDS = 3  # of reweighting
TRUST = 0.01  # of a pass, for each landmark: they settle only what the traffic leaves open
# As cached and new tokens. In each of these, another of the three terms is large.
LANDMARKS = (0, SHORT), (0, LONG), (LONGER[0], SHORT)


def _with_weights(curve: CostCurve, weights: Floats) -> CostCurve:
    fixed, token, attention = rounded(np.minimum(weights, PLAUSIBLE_MS[1]))
    return msgspec.structs.replace(
        curve, prefill_pass_ms=fixed, prefill_token_ms=token, prefill_attention=attention
    )


def with_first_guess(curve: CostCurve) -> CostCurve:
    """Until some have been timed, a prefill is taken for one very wide step without the drafter."""
    slope = np.diff(curve.verify_ms[-2:]) / np.diff(curve.verify_tokens[-2:])
    return _with_weights(curve, np.array([curve.step_ms(1, 1, 0, drafts=False), *slope, 1]))


class PrefillLearner:
    def __init__(self, curve: CostCurve) -> None:
        self._first = np.maximum(curve.prefill_weights, (PLAUSIBLE_MS[0], 0, 0))
        self._landmarks = [curve.prefill_of([cached], [new]) for cached, new in LANDMARKS]
        self._passes: deque[tuple[float, ...]] = deque(maxlen=KEPT)

    def add(self, passes: Sequence[tuple[Load, float]]) -> None:
        """Prefills that ran, and their milliseconds."""
        self._passes.extend((*load, ms) for load, ms in passes)

    def refine(self, curve: CostCurve) -> CostCurve:
        """The `curve`, with the prefill's terms fitted to the latest passes."""
        if len(self._passes) < FEWEST:
            return curve
        *fields, ms = np.array(self._passes, dtype=np.float64).T
        terms, ms = np.array(curve.prefill_terms(Load(*fields))).T, ms.clip(*PLAUSIBLE_MS)
        marks = np.array([curve.prefill_terms(load) for load in self._landmarks])
        weights = first = self._first * np.median(ms / (terms @ self._first))
        trust = TRUST**0.5 * marks / (marks @ first)[:, None]
        for _ in range(ROUNDS):
            expected = (terms @ weights).clip(min=PLAUSIBLE_MS[0])
            ratios = ms / expected
            root = (say_of(ratios - 1) * (ratios < STALL * np.median(ratios))) ** 0.5
            system = np.vstack([terms * (root / expected)[:, None], trust])
            weights = least_squares(system, np.append(root * ratios, trust @ first))
        return _with_weights(curve, weights)
