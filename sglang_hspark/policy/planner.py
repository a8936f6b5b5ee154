"""The host's half of a step: whether to draft, the tier, and the costs for the device.

It reads no clock, only the curve and results that every rank has, so all ranks plan alike.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hspark_kernels.choose import LEAD, TYPICAL_RUN, Costs, value_torch
from sglang_hspark.cost.curve import CostCurve, Floats, Load
from sglang_hspark.policy.budget import (
    Budget,
    Rates,
    best_budget,
    later_costs,
    rates_of,
    row_costs,
)
from sglang_hspark.policy.config import PolicyConfig
from sglang_hspark.policy.depth import Depths
from sglang_hspark.policy.forecast import (
    ALONE,
    CHAIN,
    PAYS,
    Forecast,
    Ints,
)
from sglang_hspark.policy.skipping import Skipper

WRITING_STEPS = 8  # a request that has copied nothing long for so many is writing new text
Demands = NDArray[np.float32]


class Decision(NamedTuple):
    load: Load
    ms: float
    cases: Ints  # how the forecast saw each request
    price: float  # the survival at which a typical token is worth its row
    costs: Floats  # for `choose`, as is the next
    own_costs: Floats  # [requests, 2]


class _Bounds(NamedTuple):
    """Of the step that is being planned."""

    curve: CostCurve
    most: Load
    most_ms: float


class Planner:
    def __init__(
        self, pool: int, gamma: int, chain: int, row_cap: int, config: PolicyConfig
    ) -> None:
        self._gamma, self._chain, self._row_cap = gamma, chain, row_cap
        self._setting, self._saves = config, "savings" in config.ideas
        self._skips = self._saves and "skipping" in config.ideas
        self.forecast = Forecast(pool, gamma, chain, "forecast" in config.ideas)
        self.reset()

    def reset(self) -> None:
        self.forecast.reset()
        self._skipper, self.depths = Skipper(), Depths(self._gamma)

    def decide(
        self,
        curve: CostCurve,
        pool_indices: Ints,
        contexts: Ints,
        room: Ints,
        most: Load,
        fixed: bool,
    ) -> Decision:
        """`most` has the step's largest tier, with every row at the mean of the `contexts`, and
        says whether the drafter may run. If `fixed`, the step is just that."""
        rates = self._rates(curve, contexts, most.drafts)
        bounds = _Bounds(curve, most, self._most_ms(curve, pool_indices, most))
        cases = self.forecast.cases_of(pool_indices, rates.overhead)
        guess = partial(self.forecast.guess, pool_indices, overhead=rates.overhead, room=room)

        drafts, best = most.drafts, None
        if drafts and self._skips and curve.draft_ms and not fixed:
            if curve.drafts_serially:
                drafts = self._share_that_pays(bounds, rates, cases)
            else:
                best = self._budget_if_drafting_pays(bounds, rates, guess(cases), cases)
                drafts = best is not None
        if not curve.drafted_tokens(drafts, self._gamma):
            cases, rates = self.forecast.undrafted(cases), self._rates(curve, contexts, False)
        best = best or self._budget(bounds, rates, guess(cases)[:, :, CHAIN], drafts)

        load = most._replace(drafts=drafts, tier=most.tier if fixed else best.tier)
        return Decision(load, best.ms, cases, *self._prices(curve, load, rates, best.price))

    def _share_that_pays(self, bounds: _Bounds, rates: Rates, cases: Ints) -> float:
        """Of the passes of a drafter that takes one a token."""
        curve, free = bounds.curve, min(bounds.curve.free_draft_tokens, self._gamma)
        shares = np.arange(min(curve.draft_passes, self._gamma - free) + 1) / curve.draft_passes
        step_ms = curve.step_ms(*bounds.most._replace(tier=len(cases), drafts=shares))
        within = step_ms[: max(np.count_nonzero(step_ms <= bounds.most_ms), 1)]
        return float(shares[self.depths.passes(cases, free, within, rates.row_ms)])

    def _budget_if_drafting_pays(
        self, bounds: _Bounds, rates: Rates, demands: Demands, cases: Ints
    ) -> Budget | None:
        drafted = self._budget(bounds, rates, demands[:, :, CHAIN], drafts=True)
        if drafted.ms > bounds.most_ms:
            return None
        alone = self._budget(bounds, rates, demands[:, :, ALONE], drafts=False)
        return drafted if self._skipper.drafts(drafted, alone, cases) else None

    def _budget(self, bounds: _Bounds, rates: Rates, demands: Demands, drafts: float) -> Budget:
        """The best tier for the `demands` [requests, scenarios, savings]."""
        row_ms, surcharge_ms = rates.row_ms if self._saves else None, 0.0
        if rates.surcharges.any():
            paying = demands[..., PAYS].sum(axis=1)
            surcharge_ms = rates.row_ms * (paying @ rates.surcharges) / max(paying.sum(), 1)
        most, demand = bounds.most._replace(drafts=drafts), demands.sum(axis=0)
        return best_budget(demand, bounds.curve, most, row_ms, bounds.most_ms, surcharge_ms)

    def _prices(
        self, curve: CostCurve, load: Load, rates: Rates, price: float
    ) -> tuple[float, Floats, Floats]:
        """The last three fields of a Decision, where a row must yield `price` times its cost."""
        tables = np.ones((2, self._chain))
        if self._saves:
            tables[0] = row_costs(curve, rates, load, self._chain)
            tables[1] = later_costs(curve, rates, load, self._chain, self._row_cap)
        costs = Costs(price, rates.empty_row)
        now, later = tables[:, min(TYPICAL_RUN.value, self._chain - 1)].tolist()
        value = value_torch(TYPICAL_RUN.value + LEAD.value, rates.overhead, later)
        own_costs = np.array([rates.overheads, rates.surcharges]).T
        return min(price * now / value, 1), np.append(costs, tables), own_costs

    def _rates(self, curve: CostCurve, contexts: Ints, drafts: bool) -> Rates:
        if not self._saves:
            return Rates(1.0, np.zeros(len(contexts)), np.zeros(len(contexts)))
        return rates_of(curve, contexts, self._row_cap, drafts)

    def _most_ms(self, curve: CostCurve, pool_indices: Ints, most: Load) -> float:
        """Wide steps keep only those waiting who write new text. Where they are half the batch or
        more, a step may take twice as long as one of whole blocks; where a quarter, four times."""
        if self._setting.max_step_ms is not None:
            return self._setting.max_step_ms
        writers = np.count_nonzero(self.forecast.novel_steps[pool_indices] >= WRITING_STEPS)
        if writers == 0 or most.requests == 1:
            return math.inf
        widest = curve.step_ms(*most._replace(tier=most.requests * (self._gamma + 1), drafts=True))
        return max(most.requests / writers, 2) * float(widest)
