import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.lookup import Candidates
from hspark_kernels.price import price_torch, price_triton
from support.kernels import WEIGHTS, both, random_step


def price(candidates, confidence, greedy):
    args = candidates, confidence, greedy, WEIGHTS
    return both(price_triton, price_torch, *args, atol=1e-6, rtol=1e-4)


def copy_chance(run):
    return 1 / (1 + math.exp(1.6 - 1.3 * math.log(run)))


def one_request(tokens, match, confidence, greedy):
    match = torch.tensor([match], dtype=torch.int32)
    candidates = Candidates(torch.tensor([tokens]), match, match)
    return price(candidates, torch.tensor([confidence]), torch.tensor([greedy]))[0].tolist()


@given(st.integers(0, 2**32), st.integers(1, 8), st.sampled_from([8, 9, 127]))
def test_survivals_never_rise_and_end_with_the_chain(seed, gamma, chain):
    candidates, confidence, greedy, _ = random_step(seed, 3, gamma, chain)
    survival = price(candidates, confidence, greedy)
    assert (survival.diff() <= 0).all()
    assert (survival <= 1).all()
    assert (survival[candidates.tokens < 0] == 0).all()


def test_a_copy_grows_surer_with_its_run():
    copy, block = one_request([[4, 5, -1], [9, -1, -1]], [10, 0], [0.5], greedy=False)
    assert copy == pytest.approx([copy_chance(10), copy_chance(10) * copy_chance(11), 0])
    assert block == [0.5, 0, 0]


def test_differing_drafters_each_lose():
    copy, block = one_request([[4, -1], [9, -1]], [10, 0], [0.5], greedy=True)
    c = copy_chance(10)
    assert [copy[0], block[0]] == pytest.approx([c / (2 - c), (1 - c) / (2 - c)])


def test_agreeing_drafters_share_the_higher_estimate():
    copy, block = one_request([[4, -1], [4, -1]], [2, 0], [0.75], greedy=True)
    assert copy[0] == block[0] == 0.75


@pytest.mark.parametrize("odd", [math.nan, -1.0, -math.inf])
@pytest.mark.parametrize("greedy", [True, False])
def test_a_confidence_that_is_no_probability_counts_as_none(odd, greedy):
    copy, block = one_request([[4, -1], [9, -1]], [10, 0], [odd], greedy)
    assert [copy[0], block[0]] == pytest.approx([copy_chance(10), 0])


def test_a_copy_ends_at_an_id_outside_the_vocabulary():
    copy, _ = one_request([[4, -1, 6], [9, -1, -1]], [200, 0], [0.1], greedy=True)
    assert copy[0] > 0.9
    assert copy[1:] == [0, 0]
