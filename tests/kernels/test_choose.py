import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.choose import choose_torch, choose_triton
from hspark_kernels.lookup import Candidates
from support.kernels import both, random_step


def choose(candidates, survival, greedy, price):
    return both(choose_triton, choose_torch, candidates, survival, greedy, torch.tensor([price]))


def graft(survival, greedy, price):
    survival = torch.tensor([survival])
    zeros = torch.zeros(survival.shape[:2], dtype=torch.int32)
    candidates = Candidates(torch.zeros_like(survival).long(), zeros, zeros)
    return choose(candidates, survival, torch.tensor([greedy]), price).graft.item()


@given(
    st.integers(0, 2**32),
    st.integers(1, 8),
    st.sampled_from([8, 9, 127]),
    st.sampled_from([0.0, 0.05, 0.4, 1.0]),
)
def test_the_chosen_candidate_is_passed_on_whole(seed, gamma, chain, price):
    candidates, _, greedy, survival = random_step(seed, 4, gamma, chain)
    chains = choose(candidates, survival, greedy, price)
    for i, j in enumerate(chains.graft.tolist()):
        assert chains.tokens[i].equal(candidates.tokens[i, j])
        assert chains.survival[i].equal(survival[i, j])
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
