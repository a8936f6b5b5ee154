"""The host's half of a step: whether DSpark drafts, the tier, and the costs for the device.

It reads no clock, only the curve and results that every rank has, so all ranks plan alike.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hspark_kernels.choose import TYPICAL_RUN, Costs, run_at, value_torch
from sglang_hspark.cost.curve import CostCurve, Floats, Load
from sglang_hspark.policy.budget import (
    Budget,
    Rates,
    best_budget,
    later_costs,
    rates_of,
    slot_costs,
)
from sglang_hspark.policy.forecast import (
    ALONE,
    CHAIN,
    COPY_RUNS,
    NOVEL,
    PAYS,
    SITUATIONS,
    Forecast,
    Ints,
    net_of,
)
from sglang_hspark.policy.settings import Setting
from sglang_hspark.policy.skipping import Choice, Skipper

FEWEST_STEPS = 4  # of novel text, before its cost is believed
WRITING_STEPS = 8  # a request that has copied nothing long for so many is writing new text
NOVEL_STEPS = 256  # about so many steps of novel text are remembered
# Steps in a row that rest, before the lookup tries for a copy again: without DSpark, and with it.
RESTS = 15, 7
REST_MEMORY = 8  # plans. A rest outlasts the situation that it was planned in
USUAL_RUN, LEAST_RUN = Costs(1).novel_run, 0.5


class Decision(NamedTuple):
    load: Load
    ms: float
    cases: Ints  # how the forecast saw each request
    price: float  # the survival at which a typical token is worth its slot
    costs: Floats  # for `choose`, as is the next
    own_costs: Floats  # [requests, 2]


class Planner:
    def __init__(self, pool: int, gamma: int, chain: int, row_cap: int, setting: Setting) -> None:
        self._gamma, self._chain, self._row_cap = gamma, chain, row_cap
        self._setting, self._saves = setting, "savings" in setting.ideas
        self._skips = self._saves and "skipping" in setting.ideas
        self.forecast = Forecast(pool, gamma, chain, "forecast" in setting.ideas)
        self.reset()

    def reset(self) -> None:
        self.forecast.reset()
        self._skipper = Skipper()
        # Steps of novel text, their rows and their gains: without DSpark, then with it.
        self._novel = np.zeros((2, 3))
        self._rests: list[Decision] = []  # the next steps, for as long as this batch writes
        self._rest_saves = 0.0  # ms, by the latest plans

    def admit(self, row: int, prompt: int, predicts: bool) -> None:
        self.forecast.admit(row, prompt, predicts)
        self._rests.clear()

    def decide(
        self, curve: CostCurve, rows: Ints, contexts: Ints, room: Ints, most: Load, fixed: bool
    ) -> Decision:
        """`most` has the step's largest tier, with every row at the mean of the `contexts`, and
        says whether DSpark may draft. If `fixed`, the step is just that."""
        skips = self._skips and not fixed
        may_rest = skips and curve.lookup_ms > 0 and self.forecast.all_write(rows)
        if may_rest and self._rests and self._rests[-1].load.requests == len(rows):
            step = self._rests.pop()
            self._skipper.earn(step.load.drafts, step.ms)
            return step

        rates, most_ms = self._rates(curve, contexts, most.drafts), self._most_ms(curve, rows, most)
        overhead = rates.overhead
        cases, choice = self.forecast.cases_of(rows, overhead), Choice(most.drafts)

        def budget(demands: NDArray[np.float32], drafts: bool) -> Budget:
            row_ms, surcharge_ms = rates.row_ms if self._saves else None, 0.0
            if rates.surcharges.any():
                paying = demands[..., PAYS].sum(axis=1)
                surcharge_ms = rates.row_ms * (paying @ rates.surcharges) / max(paying.sum(), 1)
                demands = net_of(demands, rates.surcharges)
            load = most._replace(drafts=drafts)
            return best_budget(demands.sum(axis=0), curve, load, row_ms, most_ms, surcharge_ms)

        def rest_saves(alone: Budget) -> float:
            """With DSpark or without: the lookup earns about as much beside a block as alone."""
            bare = most._replace(tier=len(rows), drafts=False, rests=True)
            return -float(curve.step_ms(*bare)) - alone.net_ms if may_rest else 0.0

        saved_ms = 0.0
        if most.drafts:
            weighs = skips and bool(curve.draft_ms)
            # A short memory would stop drafting after a bad patch, and then stay as it was.
            demand = self.forecast.guess(rows, cases, overhead, room, far=weighs)
            best = budget(demand[:, :, CHAIN], True)
            if weighs and best.ms > most_ms:
                choice = Choice(False)
            elif weighs:
                alone = budget(demand[:, :, ALONE], False)
                choice, saved_ms = self._skipper.choose(best, alone, cases), rest_saves(alone)
        load = most._replace(drafts=choice.drafts)
        if not load.drafts:
            cases, rates = self.forecast.undrafted(cases), self._rates(curve, contexts, False)
            best = budget(self.forecast.guess(rows, cases, overhead, room)[:, :, CHAIN], False)
            saved_ms = rest_saves(best)
        load = load if fixed else load._replace(tier=best.tier)
        step = Decision(load, best.ms, cases, *self._prices(curve, load, rates, best.price))
        # A request's first steps ask for other tiers than the rest.
        settled = not load.drafts or (cases % SITUATIONS == NOVEL).all()
        self._rests = []
        self._rest_saves += may_rest * (saved_ms - self._rest_saves) / REST_MEMORY
        if min(saved_ms, self._rest_saves) > 0 and settled and not choice.probes:
            # No price: rows are not worth skipping where the tier is about what the blocks ask for.
            tier = min(load.tier, len(rows) * (1 + self._gamma * load.drafts))
            rest = load._replace(tier=tier, rests=True)
            rested = step._replace(load=rest, ms=float(curve.step_ms(*rest)), price=0.0)
            self._rests = [rested] * RESTS[load.drafts]
        return step

    def _prices(
        self, curve: CostCurve, load: Load, rates: Rates, price: float
    ) -> tuple[float, Floats, Floats]:
        """The last three fields of a Decision, where a slot must yield `price` times its cost."""
        tables = np.ones((2, self._chain))
        if self._saves:
            tables[0] = slot_costs(curve, rates, load, self._chain)
            tables[1] = later_costs(curve, rates, load, self._chain, self._row_cap)
        overhead = rates.overhead
        novel_run = self._novel_run(curve, load, overhead, float(tables[1, 0]))
        lead = 2 * novel_run - USUAL_RUN  # where drafts are poor, a short match is little better
        costs = Costs(price, novel_run, lead, rates.empty_slot)
        slot, row = tables[:, min(TYPICAL_RUN.value, self._chain - 1)].tolist()
        value = value_torch(TYPICAL_RUN.value + lead, overhead, row)
        own_costs = np.array([rates.overheads, rates.surcharges]).T
        return min(price * slot / value, 1), np.append(costs, tables), own_costs

    def observe(self, cases: Ints, drafted: bool, granted: Ints, gained: Ints, run: Ints) -> None:
        """What a step gave its requests. One that ended in a long `run` was not novel text."""
        novel = (cases % SITUATIONS == NOVEL) & (run < COPY_RUNS[0])
        steps = int(novel.sum())
        rows, gains = (granted[novel].clip(max=self._gamma) + 1).sum(), gained[novel].sum()
        self._novel[int(drafted)] *= (1 - 1 / NOVEL_STEPS) ** steps
        self._novel[int(drafted)] += steps, rows, gains

    def _rates(self, curve: CostCurve, contexts: Ints, drafts: bool) -> Rates:
        if not self._saves:
            return Rates(1.0, np.zeros(len(contexts)), np.zeros(len(contexts)))
        return rates_of(curve, contexts, self._row_cap, drafts)

    def _most_ms(self, curve: CostCurve, rows: Ints, most: Load) -> float:
        """Wide steps keep only those waiting who write new text. Where they are half the batch or
        more, a step may take twice as long as DSpark's widest; where a quarter, four times."""
        if self._setting.max_step_ms is not None:
            return self._setting.max_step_ms
        writers = np.count_nonzero(self.forecast.novel_steps[rows] >= WRITING_STEPS)
        if writers == 0 or len(rows) == 1:
            return math.inf
        widest = curve.step_ms(*most._replace(tier=len(rows) * (self._gamma + 1), drafts=True))
        return max(len(rows) / writers, 2) * float(widest)

    def _novel_run(self, curve: CostCurve, load: Load, overhead: float, row: float) -> float:
        """The run at which `choose` values a token as novel text has lately cost. It takes that to
        weigh drafting against not drafting; to cut DSpark's chains, a rough value is enough."""
        steps, rows, gains = self._novel[int(load.drafts)].tolist()
        if steps < FEWEST_STEPS or not overhead or (load.drafts and not curve.draft_ms):
            return USUAL_RUN
        value = max(((overhead + 1) * steps + (rows - steps) * row) / gains / row, 1.01)
        return min(max(run_at(value, overhead / row), LEAST_RUN), USUAL_RUN)
