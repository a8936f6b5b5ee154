"""Refines a curve from the times of served steps, a window of them at once.

A machine speeds up and slows down as a whole, which says nothing of what a row costs. So the
curve takes its pace from the last window alone, and its shape from how steps within one window
differed, over many windows.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from sglang_hspark.cost.curve import CostCurve, Floats, Load
from sglang_hspark.cost.measure import CROWDS, LONG, LONGER, SHORT, WIDE, least_squares
from sglang_hspark.cost.terms import bends_of, stacked, terms_of, weighted, weights_of

WINDOW = 16  # steps
KEPT = 0.98  # of the evidence on the shape, from one window to the next
TRUST = 8  # the curve as it stands is worth at least so many steps
STIFFNESS = 30  # and its bends so many each. A dip that noise made would draw the tiers to it
STALL = 2.0  # times the expected time
MOST_MISS = 0.2  # a step that is off by a larger share pulls no harder on the curve
PLAUSIBLE_MS = 0.01, 1e5
FIRM = 1e3  # the weight of a condition that must hold


def _landmarks(curve: CostCurve, longest: int) -> Load:
    """Steps of all kinds. A change to the curve is as large as its effect on these."""
    crowds = {*CROWDS[:3], *curve.draft_requests} - {0}
    loads = [
        Load(max(rows, requests), requests, requests * context, drafts)
        for rows, requests, context, drafts in product(
            curve.verify_tokens, crowds, (SHORT, LONG), (False, True)
        )
    ]
    # Agents' steps. Were these very wide or crowded too, a curve that began with no cost for the
    # context could hardly move from there.
    loads += [
        Load(rows, requests, min(context, requests * longest), drafts, after_prefill=after_prefill)
        for rows, requests, context, drafts, after_prefill in product(
            (WIDE // 8, WIDE), CROWDS[:2], LONGER, (False, True), (False, True)
        )
    ]
    return stacked(loads)


def _shares(terms: Floats, weights: Floats) -> Floats:
    """Each step's terms, over its expected time."""
    return terms / (terms @ weights)[:, None]


def say_of(misses: Floats) -> Floats:
    """The weight in a fit of each pass that missed its expected time by such a share."""
    return MOST_MISS / abs(misses).clip(min=MOST_MISS)


class Learner:
    def __init__(self, curve: CostCurve, longest: int = LONGER[-1]) -> None:
        """No request has a context of more than the `longest`."""
        self.curve = curve
        self._landmarks = terms_of(curve, _landmarks(curve, longest))
        # The norm of `_evidence` @ a change of the weights is how far it goes against past steps.
        self._evidence = self._trust(weights_of(curve))
        self._stalled: set[tuple[int, ...]] = set()

    def refine(self, window: Sequence[tuple[Load, float]]) -> CostCurve:
        """From steps that ran close together, and their milliseconds."""
        loads, ms = zip(*window, strict=True)
        weights, terms = weights_of(self.curve), terms_of(self.curve, stacked(loads))
        ratios = np.clip(ms, *PLAUSIBLE_MS) / (terms @ weights)
        believed = self._believed(loads, ratios / np.median(ratios))
        ratios, shares = ratios[believed], _shares(terms[believed], weights)
        misses = np.log(ratios / np.median(ratios))
        say = say_of(misses)
        usual, root = np.average(shares, axis=0, weights=say), say**0.5
        past = np.vstack([KEPT**0.5 * self._evidence, (1 - KEPT) ** 0.5 * self._trust(weights)])
        system = np.vstack([past, root[:, None] * (shares - usual)])
        # The window's usual step keeps its time here, and then the whole curve takes the pace.
        wanted = np.concatenate([past @ weights, root * misses, [FIRM]])
        fitted = least_squares(np.vstack([system, FIRM * usual]), wanted)
        weights = np.maximum(fitted, weights / 2)  # so no step comes to take no time
        pace = np.median(ratios / (shares @ weights))
        self._evidence = np.linalg.qr(system, mode="r") / pace
        self.curve = weighted(self.curve, np.minimum(weights * pace, PLAUSIBLE_MS[1]))
        return self.curve

    def _trust(self, weights: Floats) -> Floats:
        shares = _shares(self._landmarks, weights) * (TRUST / len(self._landmarks)) ** 0.5
        ms = self.curve.step_ms(np.array(self.curve.verify_tokens[1:-1]), 1, 0)
        return np.vstack([shares, STIFFNESS**0.5 * bends_of(self.curve, ms)])

    def _believed(self, loads: Sequence[Load], ratios: Floats) -> list[bool]:
        """A very slow step is a stall, unless the last step of its kind was very slow too."""
        believed = []
        for load, slow in zip(loads, (ratios > STALL).tolist(), strict=True):
            length = (load.context // LONG).bit_length() // 2
            kind = load.tier.bit_length(), length, load.drafts, load.after_prefill
            believed.append(not slow or kind in self._stalled)
            self._stalled = self._stalled | {kind} if slow else self._stalled - {kind}
        return believed
