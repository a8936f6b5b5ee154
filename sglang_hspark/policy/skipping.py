"""Whether the drafter's pass pays, and when to try the other choice all the same."""

import numpy as np

from sglang_hspark.policy.budget import Budget
from sglang_hspark.policy.forecast import COPYING, KEPT, SITUATIONS, Forecast, Ints

# The share of time that may be lost to a step that drafts, which shows whether that pays again, and
# to one that does not, which shows what it costs.
PROBES = {True: 0.005, False: 0.002}
LEAST_LOSS = 0.02  # of a step. Were probes free at a tie, no step might draft again to break it
# Only a step that drafts shows what drafting earns, so a bad start must not end it. Beside what was
# seen, so many imagined steps count, in which drafting saved this share of a step without it.
HOPED_STEPS, HOPED_SAVING = 32, 0.5
TRIALS = 3  # steps of the whole batch, before which the drafter is never skipped


class Skipper:
    def __init__(self) -> None:
        self._tried = np.zeros(Forecast.cases, np.int64)
        self._spare_ms = dict.fromkeys(PROBES, 0.0)

    def drafts(self, drafted: Budget, alone: Budget, cases: Ints) -> bool:
        """Both budgets are from steps that drafted, which also show what the lookup alone would
        have offered. The less a probe would lose, the more often there is one."""
        earned = drafted.net_ms - alone.net_ms
        hoped = HOPED_SAVING * alone.ms - (drafted.ms - alone.ms)
        tried = self._tried[cases[cases % SITUATIONS < COPYING]]  # a copy seldom needs a draft
        doubt = float((HOPED_STEPS / (HOPED_STEPS + tried.clip(max=KEPT))).sum()) / len(cases)
        earned += doubt * max(hoped - earned, 0)
        pays, loss = earned >= 0, max(abs(earned), LEAST_LOSS * alone.ms)
        if 2 * np.count_nonzero(tried < TRIALS * len(cases)) >= len(cases):
            drafts = True
        elif self._spare_ms[not pays] >= loss:
            self._spare_ms[not pays] -= loss
            drafts = not pays
        else:  # time on the better choice earns probes of the other
            self._spare_ms[not pays] += PROBES[not pays] * alone.ms
            drafts = pays
        if drafts:
            self._tried += np.bincount(cases, minlength=len(self._tried))
        return drafts
