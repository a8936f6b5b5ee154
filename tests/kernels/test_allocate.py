import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.allocate import allocate_torch, allocate_triton
from support.kernels import both


def allocate(survival, budget, padding=0, width=0):
    size = torch.tensor([len(survival), len(survival) + budget, width], dtype=torch.float32)
    padded = torch.nn.functional.pad(torch.as_tensor(survival), (0, 0, 0, padding))
    return both(allocate_triton, allocate_torch, padded, size)


def test_padding_takes_no_rows():
    granted, start = allocate([[0.5, 0.5], [1.0, 0.0]], 9, padding=2)
    assert (granted.tolist(), start.tolist()) == ([2, 1, -1, -1], [0, 3, 5, 5])


@pytest.mark.parametrize(("width", "granted"), [(2, [1, 1, 0]), (3, [2, 1, 0]), (4, [3, 1, 0])])
def test_at_one_width_each_request_is_granted_its_bids_that_fit(width, granted):
    grants = allocate([[0.1] * 3, [1.0, 0.0, 0.0], [0.0] * 3], 3 * (width - 1), 2, width)
    assert grants.granted.tolist() == [*granted, -1, -1]
    assert grants.start.tolist() == [width * at for at in (0, 1, 2, 3, 3)]


@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 3, 16, 17, 50]),
    st.sampled_from([2, 7, 127, 255]),
    st.floats(0, 1.2),
)
def test_the_budget_goes_to_the_highest_survivals(seed, batch, chain, share):
    torch.manual_seed(seed)
    chance = torch.tensor([0, 0.5, 0.9, 0.99, 1, 1, 1, 1])[torch.randint(8, (batch, chain))]
    survival, budget = chance.cumprod(-1), int(share**3 * batch * chain)
    granted, start = allocate(survival, budget)
    kept = torch.arange(chain) < granted[:, None]
    assert granted.sum() == min(budget, (survival >= 1 / 4095).sum())
    assert (survival * ~kept).max() <= survival.where(kept, 1).min() + 1 / 4095
    assert start.tolist() == [int(granted[:i].sum()) + i for i in range(batch)]


@pytest.mark.parametrize(
    ("budget", "granted"), [(0, [0, 0]), (1, [0, 1]), (2, [1, 1]), (4, [2, 2]), (99, [2, 3])]
)
def test_ties_go_to_the_earlier_request_and_hopeless_tokens_get_nothing(budget, granted):
    assert allocate([[0.5, 0.5, 0.0], [1.0, 0.5, 0.1]], budget).granted.tolist() == granted
