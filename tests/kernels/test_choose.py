import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.choose import Costs, choose_torch, choose_triton
from hspark_kernels.lookup import Candidates
from hspark_kernels.price import Prices
from support.kernels import ROUNDING, both, random_step


def choose(candidates, prices, greedy, price, overhead=0, surcharge=0, row_costs=None, **costs):
    """`overhead` and `surcharge` are each one number, or one for each request."""
    row_costs = row_costs or [1] * prices.survival.shape[2]
    costs = torch.tensor([*Costs(price, **costs), *row_costs, *row_costs]).float()
    pool_indices, own_costs = (
        len(greedy) - torch.arange(len(greedy)),
        torch.zeros(len(greedy) + 1, 2),
    )
    for column, values in enumerate((overhead, surcharge)):
        own_costs[pool_indices, column] = torch.tensor(values).float()
    inputs = candidates, prices, greedy, own_costs, pool_indices, costs
    return both(choose_triton, choose_torch, *inputs, **ROUNDING)


def choose_among(survival, greedy, *costs, match=0, **more):
    survival = torch.tensor(survival)
    facts = [torch.tensor(match).int().reshape(-1, 1).expand(survival.shape[:2]).contiguous()] * 5
    candidates, prices = Candidates(survival.long(), *facts), Prices(survival, survival.int())
    return choose(candidates, prices, torch.tensor([greedy] * len(survival)), *costs, **more)


def graft(survival, greedy, price, **more):
    return choose_among([survival], greedy, price, **more).graft.item()


@given(
    st.integers(0, 2**32),
    st.integers(1, 8),
    st.sampled_from([8, 9, 127]),
    st.sampled_from([0.0, 0.05, 0.4, 1.0]),
    st.sampled_from([0, 15, 700]),
    st.sampled_from([0, 9]),
)
def test_the_chosen_candidate_is_passed_on_whole(seed, gamma, chain, price, overhead, experts):
    candidates, _, greedy, prices = random_step(seed, 4, gamma, chain)
    row_costs = [1 + experts / (1 + depth) for depth in range(chain)]
    overheads, surcharges = [overhead * (1 + at / 10) for at in range(4)], [-0.6, 0, 0.1, 3]
    chains = choose(
        candidates, prices, greedy, price, overheads, surcharges, row_costs, empty_row=0.3
    )
    assert (chains.bid[chains.survival == 0] == 0).all()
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
def test_a_long_unsure_copy_wins_only_while_rows_are_cheap(greedy, price, chosen):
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


def test_a_copy_that_keeps_breaking_is_dearer_to_get_later_than_a_sure_one():
    survival = [[[0.5, 0.45], [0, 0]], [[0.451, 0.45], [0, 0]]]
    shaky, sure = choose_among(survival, True, 1, 20, match=60).asks[:, 0, 1]
    assert shaky / (1 - shaky) > 1.5 * sure / (1 - sure)


def test_a_request_whose_steps_cost_more_bids_more():
    short, long = choose_among([[[0.5, 0.4], [0, 0]]] * 2, True, 1, [20, 30]).bid
    assert (long > short).all()


@pytest.mark.parametrize("greedy", [True, False])
def test_a_token_bids_its_saving_less_what_its_own_context_adds_to_a_row(greedy):
    """A row takes 0.2 for its slot, and attention takes 0.05 or 1.55: 0.8 on average."""
    survival = [[[0.95, 0.5, 0.1], [0] * 3]] * 2
    chains = choose_among(survival, greedy, 1, 0, [-0.75, 0.75], empty_row=0.2)
    short, long = (chains.bid / (1 - chains.bid)).tolist()
    assert short == pytest.approx([0.95 * 0.25 + 0.75, 0.5 * 0.25 + 0.75, 0])
    assert long == pytest.approx([0.95 * 1.75 - 0.75, 0, 0])
    asks = chains.asks[:, 0, 0]
    assert (asks / (1 - asks)).tolist() == pytest.approx([0.95, 0.95])


@pytest.mark.parametrize("greedy", [True, False])
def test_a_long_unsure_copy_loses_where_the_context_makes_rows_dear(greedy):
    survival = [[[0.3] * 6, [0.95, 0, 0, 0, 0, 0]]] * 2
    assert choose_among(survival, greedy, 1, 20, [-0.9, 9]).graft.tolist() == [0, 1]


@pytest.mark.parametrize(("greedy", "same"), [(True, False), (False, True)])
def test_a_sampled_tokens_bid_ignores_the_match_that_follows_it(greedy, same):
    chains = choose_among([[[0, 0], [0.9, 0.8]]] * 2, greedy, 1, 20, match=[2, 200])
    assert chains.graft.tolist() == [1, 1]
    assert (chains.bid[0, 0] == chains.bid[1, 0]) == same


def test_the_lookups_own_savings_come_beside_the_chains():
    asks = choose_among([[[0.25, 0.125], [0.9, 0.5]]], True, 0.1).asks[0]
    assert (asks / (1 - asks)).flatten().tolist() == pytest.approx([0.9, 0.5, 0.25, 0.125])


def test_of_two_tokens_as_likely_the_deeper_one_bids_more_where_experts_cost():
    survival = [[[0] * 3] * 3 + [chain] for chain in ([1, 1, 0.5], [0.5, 0, 0])]
    dense, sparse = (
        choose_among(survival, True, 1, 20, row_costs=s).bid for s in (None, [4, 3, 2])
    )
    assert dense[0, 2] == dense[1, 0]
    assert sparse[0, 2] > sparse[1, 0]


def test_a_token_that_saves_less_than_its_experts_take_ends_the_chains_bids():
    bid = choose_among([[[0.9, 0.6, 0.6], [0] * 3]], True, 1, row_costs=[4, 4, 1]).bid[0]
    assert (bid > 0).tolist() == [True, False, False]


@pytest.mark.parametrize("greedy", [True, False])
def test_a_long_copy_wins_where_deep_rows_are_cheap(greedy):
    survival = [[0.5, 0.4, 0.4, 0.4], [0.9, 0, 0, 0]]
    assert graft(survival, greedy, 0.45) == 1
    assert graft(survival, greedy, 0.1, row_costs=[4.5, 1, 1, 1]) == 0
