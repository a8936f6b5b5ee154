"""Turns a server's laps into a better curve, once in every window of steps."""

from sglang_hspark.cost.curve import CostCurve, Load
from sglang_hspark.cost.learner import WINDOW, Learner
from sglang_hspark.cost.prefill import PrefillLearner
from sglang_hspark.cost.stopwatch import Lap


class Refiner:
    def __init__(self, curve: CostCurve, longest: int) -> None:
        """No request has a context of more than the `longest`."""
        self._steps, self._prefills = Learner(curve, longest), PrefillLearner(curve)
        self._window: list[tuple[Load, float]] = []
        self._laps = 0

    def add(self, lap: Lap, load: Load) -> CostCurve | None:
        """`load` is that of the lap's step. Every WINDOW-th lap gives a curve, whichever of them
        had a time, so tensor-parallel ranks get theirs at the same steps."""
        self._prefills.add(lap.prefills)
        if lap.step_ms is not None:
            self._window.append((load._replace(after_prefill=bool(lap.prefills)), lap.step_ms))
        self._laps += 1
        if self._laps % WINDOW:
            return None
        if len(self._window) >= WINDOW // 2:
            self._steps.refine(self._window)
            self._window = []
        return self._prefills.refine(self._steps.curve)
