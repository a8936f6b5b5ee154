import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sglang_hspark.cost.curve import CostCurve, Load, Window
from sglang_hspark.policy.budget import best_budget, rates_of, row_costs
from sglang_hspark.policy.forecast import CHAIN, KEPT, SAVINGS, Forecast, demand_of
from support.traces import MOE

ROOMY = np.array([999])
CURVE = CostCurve(base_ms=10, verify_tokens=[0, 100], verify_ms=[0, 100], tier_tokens=2)


def demand(savings):
    savings = np.array(savings, np.float32)
    return demand_of(savings / (1 + savings))


def scenarios(*batches):
    return np.array([demand(savings).sum(axis=0) for savings in batches], np.float32)


def tier_and_price(guess, curve, batch, context, row_cap, row_ms, most_ms=math.inf):
    return best_budget(guess, curve, Load(row_cap, batch, context), row_ms, most_ms)[:2]


def test_demand_counts_the_tokens_that_save_so_much():
    counts = demand([[64, 4, 4, 0.25, 0], [0] * 5])
    at = SAVINGS.searchsorted([2**-7, 0.25, 0.3, 4, 5, 64, 80])
    assert counts[:, at].tolist() == [[4, 4, 3, 3, 1, 1, 0], [0] * 7]


def test_the_tier_of_highest_goodput_and_its_price():
    # Tiers of 2, 4 and 6 rows give 2 / 12, 3.5 / 14 and 3.75 / 16 tokens a millisecond.
    guess = scenarios([[1, 0.125], [0.5, 0.125]])
    assert tier_and_price(guess, CURVE, 2, 0, 100, None) == (4, pytest.approx(3.5 / 14))


@pytest.mark.parametrize(("barren", "tier"), [(0, 10), (2, 10), (4, 2)])
def test_rows_are_bought_while_they_save_more_than_they_cost_on_average(barren, tier):
    guess = scenarios([[4] * 9 + [0.5] * 9], *[[[0]]] * barren)
    assert tier_and_price(guess, CURVE, 1, 0, 100, row_ms=1) == (tier, 1)


@given(st.integers(1, 40), st.integers(2, 30), st.integers(1, 300), st.floats(0, 1), st.booleans())
def test_a_tier_holds_every_anchor_and_no_more_than_it_may(batch, chain, row_cap, chance, saves):
    guess = scenarios(np.full((batch, chain), chance).cumprod(axis=1) * (50 if saves else 1))
    tier, price = tier_and_price(guess, CURVE, batch, 0, row_cap, 1 if saves else None)
    assert batch <= tier <= max(batch, row_cap)
    assert tier - batch * (chain + 1) <= max(CURVE.tier_tokens, 0.12 * tier)
    assert 0 < price <= 1


def test_a_requests_overhead_is_its_share_of_the_step():
    rates = rates_of(CURVE, np.zeros(2), 100, True)
    assert (rates.row_ms, rates.overhead, rates.empty_row) == pytest.approx((1, 5, 1))
    flat = CostCurve(base_ms=10, verify_tokens=[0, 100], verify_ms=[0, 0])
    assert rates_of(flat, np.zeros(2), 1, True).overhead == pytest.approx(1999)


def test_a_row_costs_what_its_own_request_attends_to():
    window = Window(tokens=1000, per_token_ms=0.01, per_row_token_ms=1e-3)
    curve = replace(CURVE, per_context_token_ms=1e-3, per_row_context_token_ms=1e-4, window=window)
    rates = rates_of(curve, np.array([500, 100_000]), 100, True)
    assert rates.row_ms * (1 + rates.surcharges) == pytest.approx([1.55, 12])
    assert rates.row_ms * rates.empty_row == pytest.approx(1)
    assert rates.row_ms * np.diff(rates.overheads) == pytest.approx(99.5 + 5)


@pytest.mark.parametrize(("most_ms", "tier"), [(math.inf, 22), (17, 6), (16, 6), (1, 4)])
@pytest.mark.parametrize("row_ms", [None, 1])
def test_a_bound_on_the_step_cuts_drafts_and_never_anchors(most_ms, tier, row_ms):
    guess = scenarios([[4 if row_ms else 1] * 19, [0] * 19, [0] * 19])
    assert tier_and_price(guess, CURVE, 3, 0, 100, row_ms, most_ms)[0] == tier


@given(st.integers(1, 300))
def test_without_graphs_a_batch_with_no_drafts_runs_a_row_each(batch):
    curve = CostCurve(base_ms=10, verify_tokens=[0, 100], verify_ms=[0, 100], tier_tokens=1)
    assert tier_and_price(scenarios([[0]]), curve, batch, 0, 999, 1)[0] == batch


def test_experts_make_a_deep_slot_cheap_until_the_batch_has_woken_them_all():
    def costs(curve, batch):
        rates = rates_of(curve, np.zeros(batch), 8192, True)
        return row_costs(curve, rates, Load(8 * batch, batch, 0), 255)

    alone, crowded = costs(MOE, 1), costs(MOE, 128)
    assert (np.diff(alone) <= 0).all()
    assert alone[0] > 2 * alone[15] > 4 * alone[254] > 0
    assert crowded[0] == crowded[254]
    assert set(costs(CURVE, 1)) == {1}


def guess_for(forecast, rows, overhead):
    cases = forecast.cases_of(rows, overhead)
    return forecast.guess(rows, cases, overhead, ROOMY)[0, :, CHAIN], cases


def copying_request(forecast, row, then, overhead=20):
    """Its guess once it is deep in a copy, before it asks for `then` tokens."""
    rows = np.array([row])
    forecast.admit(row)
    forecast.follow(rows, demand([[[2] * 3] * 2]), np.array([200]), np.array([True]))
    guess, cases = guess_for(forecast, rows, overhead)
    forecast.observe(cases, demand([[[2] * then] * 2]), ROOMY)
    return set(guess[:, 0].tolist())


def test_the_forecast_is_what_followed_the_same_situation():
    forecast = Forecast(3, 7, 127, learns=True)
    assert copying_request(forecast, 0, then=50) == {127}
    assert copying_request(forecast, 1, then=9) == {50}
    assert copying_request(forecast, 0, then=9) == {50, 9}
    assert copying_request(forecast, 0, then=1, overhead=700) == {127}
    forecast.admit(2)
    assert set(guess_for(forecast, np.array([2]), 20)[0][:, 0]) == {7}
    for _ in range(KEPT):
        seen = copying_request(forecast, 0, then=9)
    assert seen == {9}
    forecast.reset()
    assert copying_request(forecast, 0, then=9) == {127}


def test_the_papers_forecast_is_how_the_request_last_looked():
    forecast = Forecast(1, 7, 127, learns=False)
    assert [copying_request(forecast, 0, then=50) for _ in range(2)] == [{3}, {3}]
