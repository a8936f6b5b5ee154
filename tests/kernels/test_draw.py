import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.allocate import Slots, allocate_torch
from hspark_kernels.draw import draw_torch, draw_triton
from support.kernels import both

P, Q = [0.5, 0.0, 0.25, 0.25], [0.25, 0.25, 0.5, 0.0]


def first_verdict(token, sampled, coins, p=P, q=Q):
    slots = Slots(*torch.tensor([[1], [0]], dtype=torch.int32))
    graft = torch.tensor([sampled], dtype=torch.int32)
    args = torch.tensor([p, p]), torch.tensor([[q]]), torch.tensor([[token]]), graft, slots
    return both(draw_triton, draw_torch, *args, torch.tensor([coins, coins]))[0].item()


@given(st.integers(0, 2**32), st.sampled_from([2, 5, 4096, 9001]), st.integers(0, 12))
def test_every_verdict_is_a_token_that_the_target_allows(seed, vocab, budget):
    torch.manual_seed(seed)
    batch, gamma, chain = 3, 2, 5
    logits = 4 * torch.randn(batch + budget, vocab)
    target = logits.where(logits >= logits.median(-1, True).values, -torch.inf).softmax(-1)
    drafter = torch.randn(batch, gamma, vocab).softmax(-1)
    size = torch.tensor([batch, batch + budget])
    slots = allocate_torch((torch.rand(batch, chain) < 0.8).float().cumprod(-1), size)
    tokens, graft = torch.randint(vocab, (batch, chain)), torch.randint(gamma + 1, (batch,)).int()
    coins = torch.rand(batch + budget, 2)
    verdicts = both(draw_triton, draw_torch, target, drafter, tokens, graft, slots, coins)
    used = batch + slots.granted.sum()
    assert (target.gather(1, verdicts[:, None])[:used] > 0).all()


@pytest.mark.parametrize("sampled", [True, False])
def test_verdicts_have_the_targets_distribution(sampled):
    """Every probability is a multiple of 1/4, so coins on a grid of quarters are exact."""
    grid = [1 / 8, 3 / 8, 5 / 8, 7 / 8]
    mass = [0.0] * 4
    for token, chance in enumerate(Q[:3]):
        for keep in grid:
            for point in grid:
                mass[first_verdict(token, sampled, [keep, point])] += chance / 16
    assert mass == P


def test_a_sampled_token_that_the_target_likes_more_is_always_kept():
    assert first_verdict(0, True, [0.999, 0.999]) == 0


@pytest.mark.parametrize(("point", "token"), [(0.0, 1), (1 - 2**-24, 2)])
def test_the_extreme_coins_draw_no_forbidden_token(point, token):
    assert first_verdict(0, False, [0.0, point], p=[0.0, 0.3, 0.7, 0.0]) == token


@pytest.mark.parametrize(("point", "token"), [(0.4, 0), (0.6, 2), (0.9, 3)])
def test_a_drafter_that_gave_nan_is_ignored(point, token):
    assert first_verdict(0, True, [0.0, point], q=[torch.nan] * 4) == token
