import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.pack import Rows
from hspark_kernels.sample import rejection_sample_torch, rejection_sample_triton
from support.kernels import DEVICE, both

P, Q = [0.5, 0.0, 0.25, 0.25], [0.25, 0.25, 0.5, 0.0]


def rejection_sample(target, drafter, temperature, request, offset, sample, coins):
    rows = Rows(request, request, request, request, offset, sample)
    return both(
        rejection_sample_triton, rejection_sample_torch, target, drafter, temperature, rows, coins
    )


def target_token(sample, coins, p=P, q=Q, stride=1):
    """Token t of `p` and `q` is token t x `stride` of the vocabulary."""
    logits = torch.full((2, 1 + 3 * stride), -torch.inf)
    logits[:, ::stride] = torch.tensor([p, q]).log() / 2
    first, sample = torch.tensor([0]), torch.tensor([sample * stride])
    args = logits[:1], logits[None, 1:], torch.tensor([0.5]), first, first, sample
    return rejection_sample(*args, torch.tensor([[coins[0], coins[1], coins[1]]])).item() / stride


@given(
    st.integers(0, 2**32),
    st.sampled_from([2, 5, 4096, 9001]),
    st.sampled_from([torch.float32, torch.float16]),
)
def test_every_target_token_is_a_token_that_the_target_allows(seed, vocab, dtype):
    torch.manual_seed(seed)
    tier, batch, gamma = 8, 3, 2
    logits = 4 * torch.randn(tier, vocab)
    target = logits.where(logits >= logits.median(-1, True).values, -torch.inf).to(dtype)
    drafter = torch.randn(batch, gamma, vocab).to(dtype)
    request, offset = torch.randint(batch, (tier,)), torch.randint(2 * gamma, (tier,))
    sample = torch.randint(vocab, (tier,)).where(offset < gamma, -1)
    temperature = torch.tensor([1e-6, 0.7, 3.0])
    target_tokens = rejection_sample(
        target, drafter, temperature, request, offset, sample, torch.rand(tier, 3)
    )
    assert target.gather(1, target_tokens[:, None]).isfinite().all()


@pytest.mark.parametrize("stride", [1, 4096], ids=["across lanes", "within a lane"])
@pytest.mark.parametrize("sampled", [True, False])
def test_target_tokens_have_the_targets_distribution(sampled, stride):
    """Every probability is a multiple of 1/4, so coins on a grid of quarters are exact."""
    grid = [1 / 8, 3 / 8, 5 / 8, 7 / 8]
    mass = [0.0] * 4
    for token, chance in enumerate(Q[:3]):
        for keep in grid:
            for point in grid:
                drawn = target_token(token if sampled else -1, [keep, point], stride=stride)
                mass[int(drawn)] += chance / 16
    assert mass == P


def test_a_sampled_token_that_the_target_likes_more_is_always_kept():
    assert target_token(0, [0.999, 0.999]) == 0


@pytest.mark.parametrize(("point", "token"), [(0.0, 1), (1 - 2**-24, 2)])
def test_the_extreme_coins_draw_no_forbidden_token(point, token):
    assert target_token(-1, [0.0, point], p=[0.0, 0.3, 0.7, 0.0]) == token


@pytest.mark.parametrize(("point", "token"), [(0.4, 0), (0.6, 2), (0.9, 3)])
def test_a_drafter_that_gave_nan_is_ignored(point, token):
    assert target_token(0, [0.0, point], q=[torch.nan] * 4) == token


def test_logits_cut_from_a_padded_vocabulary_are_read_by_row():
    logits = torch.eye(6, 8).log().to(DEVICE)[:, :6]
    none, heat = torch.zeros(6, dtype=torch.int64, device=DEVICE), torch.ones(1, device=DEVICE)
    rows, coins = Rows(*[none] * 5, none - 1), torch.rand(6, 3, device=DEVICE)
    assert rejection_sample_triton(logits, logits[None], heat, rows, coins).tolist() == list(
        range(6)
    )
