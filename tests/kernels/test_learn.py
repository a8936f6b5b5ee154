import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.accept import AcceptResult
from hspark_kernels.choose import Chains
from hspark_kernels.learn import learn_torch, learn_triton
from hspark_kernels.model import KIND_SHIFT, SAMPLED, TRAITS, Model, cell_torch
from support.kernels import both, random_model, random_step


def step_of(tokens, survival, profile, target_tokens, accept_lengths, ungranted=0):
    unread = torch.zeros_like(accept_lengths)
    chains = Chains(tokens, survival, profile, survival, *[unread] * 4)
    return (
        chains,
        accept_lengths - ungranted,
        AcceptResult(F.pad(target_tokens, (0, 1)), accept_lengths, unread),
    )


def random_target_tokens(seed, batch, chain):
    candidates, _, _, prices = random_step(seed, batch, 3, chain)
    tokens, survival, profile = (field[:, 2].contiguous() for field in (candidates.tokens, *prices))
    target_tokens = torch.where(torch.rand(batch, chain) < 0.8, tokens, 9)
    return tokens, survival, profile, target_tokens, torch.randint(chain + 2, (batch,)).int()


@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from([3, 8, 255]))
def test_the_kernel_learns_as_its_twin_does_and_clears_its_tallies(seed, batch, chain):
    step, model = step_of(*random_target_tokens(seed, batch, chain), seed % 2), random_model()
    both(learn_triton, learn_torch, model, *step, atol=1e-4, rtol=0)
    assert not model.tally.any()


@given(st.integers(0, 2**32))
def test_the_order_of_the_batch_and_its_padding_change_no_bit(seed):
    fields, model = random_target_tokens(seed, 6, 8), random_model()
    twin = Model(*(field.clone() for field in model))
    learn_torch(model, *step_of(*(field[:4] for field in fields)))
    fields[-1][4:] = 0
    learn_torch(twin, *step_of(*(field[[2, 0, 3, 1, 4, 5]] for field in fields)))
    torch.testing.assert_close(model, twin, atol=0, rtol=0)


@pytest.mark.parametrize("batch", [1, 200])
def test_a_wrong_prior_is_unlearned_at_any_batch_size(batch):
    torch.manual_seed(0)
    model, profile = Model.unlearned(torch.zeros(6)), torch.full((batch, 1), 0x112345).int()
    ones = torch.ones(batch, 1, dtype=torch.int64)
    for _ in range(max(1000 // batch, 20)):
        odds = sum(model.correction[cell_torch(profile, trait)] for trait in range(TRAITS.value))
        chance, target_tokens = (odds + 3).sigmoid(), (torch.rand(batch, 1) < 0.3).long()
        learn_torch(model, *step_of(ones, chance, profile, target_tokens, ones[:, 0].int()))
    assert chance[0].item() == pytest.approx(0.3, abs=0.05)
    assert model.correction.count_nonzero() == TRAITS.value


def test_tokens_past_the_last_target_token_change_nothing():
    model, tokens = Model.unlearned(torch.zeros(6)), torch.tensor([[1, 2, 3]])
    survival, profile = torch.tensor([[0.5, 0.25, 0.125]]), tokens.int()
    step = step_of(tokens, survival, profile, torch.tensor([[1, 9, 3]]), torch.tensor([2]).int())
    both(learn_triton, learn_torch, model, *step, atol=1e-6, rtol=0)
    assert model.correction[1:4].sign().tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("copied", "ungranted", "counts"), [(0, 0, True), (0, 1, False), (1, 1, True)]
)
def test_a_sampled_token_counts_only_if_it_was_granted(copied, ungranted, counts):
    model, one = Model.unlearned(torch.zeros(6)), torch.ones(1, 2).long()
    profile = one.int() * (SAMPLED.value + copied << KIND_SHIFT.value)
    step = step_of(one, torch.tensor([[0.5, 0.25]]), profile, 2 * one, one[:, 0].int(), ungranted)
    both(learn_triton, learn_torch, model, *step, atol=1e-6, rtol=0)
    assert model.correction.any() == counts
