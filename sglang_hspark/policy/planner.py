"""The host's half of a step: whether to draft, the tier, and the costs for the device.

It reads no clock, only the curve and results that every rank has, so all ranks plan alike.
"""

import math
from collections.abc import Sequence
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
    best_width,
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
from sglang_hspark.policy.tiers import tier_of, widths_within

WRITING_STEPS = 8  # a request that has copied nothing long for so many is writing new text
Demands = NDArray[np.float32]


class Decision(NamedTuple):
    load: Load
    width: int  # of every request, or 0 if chains are packed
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
        self,
        pool: int,
        gamma: int,
        chain: int,
        row_cap: int,
        config: PolicyConfig,
        widths: Sequence[int] = (),
    ) -> None:
        self._gamma, self._chain, self._row_cap, self._widths = gamma, chain, row_cap, widths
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

        tier, width = self._dictated(curve, most) if fixed else (best.tier, best.width)
        load = most._replace(drafts=drafts, tier=tier)
        return Decision(load, width, best.ms, cases, *self._prices(curve, load, rates, best.price))

    def _dictated(self, curve: CostCurve, most: Load) -> tuple[int, int]:
        """The tier and the width."""
        if not self._widths:
            return most.tier, 0
        width = widths_within(self._widths, most.requests, most.tier)[-1]
        return tier_of(most.requests * width, self._row_cap, curve.tier_tokens), width

    def _share_that_pays(self, bounds: _Bounds, rates: Rates, cases: Ints) -> float:
        """Of the passes of a drafter that takes one a token."""
        curve, free = bounds.curve, min(bounds.curve.free_draft_tokens, self._gamma)
        shares = np.arange(min(curve.draft_passes, self._gamma - free) + 1) / curve.draft_passes
        tier = len(cases) * min(self._widths, default=1)
        step_ms = curve.step_ms(*bounds.most._replace(tier=tier, drafts=shares))
        within = step_ms[: max(np.count_nonzero(step_ms <= bounds.most_ms), 1)]
        row_ms = 0.0 if self._widths else rates.row_ms  # an even block's rows are paid for
        return float(shares[self.depths.passes(cases, free, within, row_ms)])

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
        most = bounds.most._replace(drafts=drafts)
        if self._widths:
            return best_width(demands, self._widths, bounds.curve, most, row_ms, bounds.most_ms)
        if rates.surcharges.any():
            paying = demands[..., PAYS].sum(axis=1)
            surcharge_ms = rates.row_ms * (paying @ rates.surcharges) / max(paying.sum(), 1)
        demand = demands.sum(axis=0)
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
        if self._widths:  # a row costs as much with no token in it
            tables[0], costs = 1, Costs(price)
            rates = rates._replace(surcharges=np.zeros_like(rates.surcharges))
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
