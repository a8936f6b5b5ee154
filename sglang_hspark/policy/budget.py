"""How many rows to verify, and what a row must yield."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_hspark.cost.curve import CostCurve, Floats, Load
from sglang_hspark.policy.forecast import SAVINGS, Ints
from sglang_hspark.policy.tiers import tier_of, tiers_between, widths_within

LONG_GRANT = 128  # a row's time is averaged up to so many rows a request
RUN_A_TOKEN = 3  # a chain emits about a token for so many of its run
MOST_OVERHEAD = 2000  # rows; a flat curve would give no end to it
CHEAPEST_ROW = 1e-3  # of the mean row, so that nothing is divided by 0

_INCREMENTS = np.diff(SAVINGS, prepend=np.float32(0))


class Rates(NamedTuple):
    """A step's costs in units of `row_ms`, which a row takes at the batch's mean context."""

    row_ms: float
    overheads: Floats  # of each request, before it verifies any row
    surcharges: Floats  # how much more a row of each request costs, by its own context
    empty_row: float = 1.0  # the part of a row that is paid though no token fills it
    attention: float = 0.0  # the part of a row that is due to the context

    @property
    def overhead(self) -> float:
        return float(self.overheads.sum()) / len(self.overheads)


class Budget(NamedTuple):
    tier: int
    price: float
    ms: float  # the step's
    net_ms: float  # what its draft rows save, less `ms`; for bids that are savings
    width: int = 0  # of every request, or 0 if chains are packed


def rates_of(curve: CostCurve, contexts: Ints, row_cap: int, drafts: bool) -> Rates:
    """For a batch whose requests have these `contexts`."""
    batch = len(contexts)
    tiers = np.array([batch, max(min(batch * LONG_GRANT, row_cap), batch + curve.tier_tokens)])
    least, most = curve.step_ms(tiers, batch, 0, drafts).tolist()
    rows = int(tiers[1]) - batch
    reading_ms, own_ms = curve.attention_ms(Load(1, 1, contexts))
    reading_ms = reading_ms + drafts * curve.draft_per_context_token_ms * contexts
    attention_ms = float(own_ms.sum()) / batch
    row_ms = max((most - least) / rows + attention_ms, least / batch / MOST_OVERHEAD, 1e-9)
    filling_ms = most - float(curve.step_ms(tiers[1], batch, 0, drafts, filled=batch))
    return Rates(
        row_ms,
        overheads=max(least / batch / row_ms - 1, 0) + reading_ms / row_ms,
        surcharges=np.maximum((own_ms - attention_ms) / row_ms, CHEAPEST_ROW - 1),
        empty_row=min(1 - (filling_ms / rows + attention_ms) / row_ms, 1),
        attention=attention_ms / row_ms,
    )


def row_costs(curve: CostCurve, rates: Rates, load: Load, chain: int) -> Floats:
    """In rows, at each depth of one request's chain, while the others have their even shares."""
    if (experts := curve.experts) is None:
        return np.ones(chain)
    others = (load.requests - 1) * experts.strangers(load.tier / load.requests)
    woken = np.diff(experts.touched_by(others + experts.strangers(np.arange(1, chain + 2))))
    waking = np.minimum.accumulate(woken) * experts.ms / rates.row_ms
    return (rates.empty_row + rates.attention + waking).clip(min=CHEAPEST_ROW)


def later_costs(curve: CostCurve, rates: Rates, load: Load, chain: int, row_cap: int) -> Floats:
    """In rows, for a token at each depth: a row's mean cost in the chain that would take it later.
    Where a step's first rows are its dearest, that is above 1. Were it taken for 1, no copy would
    seem worth those first rows."""
    batch, reach = load.requests, 1 + np.arange(chain) / RUN_A_TOKEN
    rows = np.minimum(batch * reach, max(row_cap - batch, 1))
    ms = curve.step_ms(batch + np.append(0, rows), *load[1:])
    return ((ms[1:] - ms[0]) / rows / rates.row_ms).clip(min=1)


def best_budget(
    demand: NDArray[np.float32],
    curve: CostCurve,
    most: Load,
    row_ms: float | None,
    most_ms: float,
    surcharge_ms: float = 0.0,
) -> Budget:
    """For the scenarios of a batch's `demand`, whose rows go to its highest bids. The tier is at
    most that of `most`, and takes at most `most_ms`, as far as it then holds every anchor.

    With `row_ms`, bids are savings in rows. The best tier saves most beyond its own time, and a
    row must save its cost. Without, they are survivals. The best tier has the highest goodput,
    and a row must yield that goodput x the row's time.

    A draft's row is expected to take `surcharge_ms` more than one at the mean context. That
    counts only towards `most_ms`.
    """
    step, (row_cap, batch, *_) = curve.tier_tokens, most
    tiers = tiers_between(batch, batch + int(demand.max()), row_cap, step)
    step_ms = curve.step_ms(tiers, *most[1:])
    within = max(np.count_nonzero(step_ms + (tiers - batch) * surcharge_ms <= most_ms), 1)
    tiers, step_ms = tiers[:within], step_ms[:within]
    draft_rows = (tiers - batch).astype(np.float32)[:, None, None]
    gain = (np.minimum(demand, draft_rows) @ _INCREMENTS).sum(axis=1) / len(demand)
    if row_ms is not None:
        if curve.experts:  # a row that stays empty wakes no expert
            filled = most._replace(tier=tiers[:, None], filled=batch + demand[:, 0])
            step_ms = curve.step_ms(*filled).mean(axis=1)
        net_ms = gain * row_ms - step_ms
        best = net_ms.argmax()
        return Budget(int(tiers[best]), 1.0, float(step_ms[best]), float(net_ms[best]))
    goodput = (batch + gain) / step_ms
    best = goodput.argmax()
    next_row_ms = (curve.step_ms(tiers[best] + step, *most[1:]) - step_ms[best]) / step
    price = float(min(goodput[best] * next_row_ms, 1.0))
    return Budget(int(tiers[best]), price, float(step_ms[best]), 0.0)


def best_width(
    demands: NDArray[np.float32],
    widths: Sequence[int],
    curve: CostCurve,
    most: Load,
    row_ms: float | None,
    most_ms: float,
) -> Budget:
    """As `best_budget`, where every request has one of the `widths`, and pays for all of it.
    `demands` is [requests, scenarios, savings]. A row that is paid for has no price."""
    batch, options = most.requests, np.array(widths_within(widths, most.requests, most.tier))
    tiers = [tier_of(batch * width, most.tier, curve.tier_tokens) for width in options]
    step_ms = curve.step_ms(*most._replace(tier=np.array(tiers), filled=batch * options))
    granted = np.minimum(demands, (options - 1).astype(np.float32)[:, None, None, None])
    gain = (granted @ _INCREMENTS).sum(axis=1).mean(axis=1)
    worth = (batch + gain) / step_ms if row_ms is None else gain * row_ms - step_ms
    best = worth[: max(np.count_nonzero(step_ms <= most_ms), 1)].argmax()
    return Budget(tiers[best], 0.0, float(step_ms[best]), float(worth[best]), int(options[best]))
