import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.budget import next_survival, tier_and_price

CURVE = CostCurve(base_ms=10, verify_tokens=[0, 100], verify_ms=[0, 100], tier_tokens=2)


def test_the_tier_of_highest_goodput_and_its_price():
    # Tiers of 2, 4 and 6 rows give 2 / 12, 3.5 / 14 and 3.7 / 16 tokens a millisecond.
    survival = np.array([[0.9, 0.1], [0.6, 0.1]], np.float32)
    assert tier_and_price(survival, CURVE, 0, 100) == (4, pytest.approx(3.5 / 14))


@given(st.integers(1, 40), st.integers(2, 30), st.integers(1, 300), st.floats(0, 1))
def test_a_tier_holds_every_anchor_and_no_more_than_it_may(batch, chain, row_cap, chance):
    survival = np.full((batch, chain), chance, np.float32).cumprod(axis=1)
    tier, price = tier_and_price(survival, CURVE, 0, row_cap)
    assert batch <= tier <= max(batch, row_cap)
    assert tier - batch * (chain + 1) <= max(CURVE.tier_tokens, 0.12 * tier)
    assert 0 < price <= 1


@pytest.mark.parametrize(
    ("unbroken", "guess"), [(True, [0.9, 0.81, 0.729, 0.6561]), (False, [0.5, 0.25, 0.225, 0.2025])]
)
def test_an_unbroken_copy_is_expected_to_grow_surer(unbroken, guess):
    survival = np.array([[0.5, 0.5, 0.9, 0.9]], np.float32).cumprod(axis=1)
    got = next_survival(survival, np.array([2]), np.array([unbroken]))
    assert got[0] == pytest.approx(guess)
