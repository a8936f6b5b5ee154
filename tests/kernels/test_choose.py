import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.choose import choose_torch, choose_triton
from hspark_kernels.lookup import Candidates
from hspark_kernels.price import Prices
from support.kernels import ROUNDING, both, random_step


def choose(candidates, prices, greedy, price, overhead=0, per_token=0):
    """Request i has 1000 x i tokens of context."""
    rows, costs = torch.arange(len(greedy)), torch.tensor([price, overhead, per_token]).float()
    inputs = candidates, prices, greedy, 1000 * rows.int(), rows, costs
    return both(choose_triton, choose_torch, *inputs, **ROUNDING)


def choose_among(survival, greedy, *costs, match=0):
    survival = torch.tensor(survival)
    facts = [torch.tensor(match).int().reshape(-1, 1).expand(survival.shape[:2]).contiguous()] * 5
    candidates, prices = Candidates(survival.long(), *facts), Prices(survival, survival.int())
    return choose(candidates, prices, torch.tensor([greedy] * len(survival)), *costs)


def graft(survival, greedy, price):
    return choose_among([survival], greedy, price).graft.item()


@given(
    st.integers(0, 2**32),
    st.integers(1, 8),
    st.sampled_from([8, 9, 127]),
    st.sampled_from([0.0, 0.05, 0.4, 1.0]),
    st.sampled_from([0, 15, 700]),
)
def test_the_chosen_candidate_is_passed_on_whole(seed, gamma, chain, price, overhead):
    candidates, _, greedy, prices = random_step(seed, 4, gamma, chain)
    chains = choose(candidates, prices, greedy, price, overhead, overhead / 1e4)
    assert (chains.bid.diff() <= 0).all()
    for i, j in enumerate(chains.graft.tolist()):
        assert chains.tokens[i].equal(candidates.tokens[i, j])
        assert chains.survival[i].equal(prices.survival[i, j])
        assert chains.profile[i].equal(prices.profile[i, j])
        assert (chains.source[i], chains.match[i]) == (
            candidates.source[i, j],
            candidates.match[i, j],
        )


@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.parametrize(("price", "chosen"), [(0.05, 0), (0.45, 1)])
def test_a_long_unsure_copy_wins_only_while_slots_are_cheap(greedy, price, chosen):
    assert graft([[0.5, 0.5, 0.5, 0.5], [0.9, 0, 0, 0]], greedy, price) == chosen


def test_a_tie_goes_to_the_copy():
    assert graft([[0.5, 0.2], [0.5, 0.2]], True, 0.1) == 0


def test_a_sampled_request_cannot_wait_for_a_better_graft():
    survival = [[0.6, 0.5, 0.4, 0.3], [0.5, 0, 0, 0], [0.5, 0.5, 0.5, 0.5]]
    assert graft(survival, True, 0.0) == 2
    assert graft(survival, False, 0.0) == 0


def test_without_overhead_a_token_saves_its_survival():
    bid = choose_among([[[0.5, 0.25], [0, 0]]], True, 0.1, match=200).bid[0]
    assert (bid / (1 - bid)).tolist() == pytest.approx([0.5, 0.25])


def test_a_token_deep_in_a_copy_bids_less_than_a_novel_one():
    novel, deep = choose_among([[[0.5, 0.4], [0, 0]]] * 2, True, 1, 20, match=[2, 200]).bid
    assert novel[1] > deep[0] > 1 / 3


def test_a_request_with_more_context_bids_more():
    short, long = choose_among([[[0.5, 0.4], [0, 0]]] * 2, True, 1, 20, 0.01).bid
    assert (long > short).all()


@pytest.mark.parametrize(("greedy", "same"), [(True, False), (False, True)])
def test_a_sampled_tokens_bid_ignores_the_match_that_follows_it(greedy, same):
    chains = choose_among([[[0, 0], [0.9, 0.8]]] * 2, greedy, 1, 20, match=[2, 200])
    assert chains.graft.tolist() == [1, 1]
    assert (chains.bid[0, 0] == chains.bid[1, 0]) == same
