import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.lookup import Candidates
from hspark_kernels.model import KIND_SHIFT, Model, cell_torch
from hspark_kernels.price import price_torch, price_triton
from support.kernels import ROUNDING, both, random_model, random_step


def price(*args):
    return both(price_triton, price_torch, *args, **ROUNDING)


def copy_chance(run, shift=0):
    return 1 / (1 + math.exp(1.6 - 1.3 * math.log(run) - shift))


def plain_model():
    return Model.unlearned(torch.tensor([-1.6, 1.3, 0, 0, 0.5, -2]))


def priced(tokens, match, confidence, greedy, disagreement=True, seconded=0, model=None):
    match = torch.tensor([match], dtype=torch.int32)
    found = match.sign()
    candidates = Candidates(torch.tensor([tokens]), match, match, match, found, found * seconded)
    inputs = torch.tensor([confidence]), torch.tensor([greedy]), model or plain_model()
    return price(candidates, *inputs, disagreement)


def one_request(*args, **kwargs):
    return priced(*args, **kwargs).survival[0].tolist()


@given(st.integers(0, 2**32), st.integers(1, 8), st.sampled_from([8, 9, 127]), st.booleans())
def test_survivals_never_rise_and_end_with_the_chain(seed, gamma, chain, disagreement):
    candidates, confidence, greedy, _ = random_step(seed, 3, gamma, chain)
    candidates.distance.mul_(seed % 30)
    survival, _ = price(candidates, confidence, greedy, random_model(), disagreement)
    assert (survival.diff() <= 0).all()
    assert (survival <= 1).all()
    assert (survival[candidates.tokens < 0] == 0).all()


def test_a_copy_grows_surer_with_its_run():
    copy, block = one_request([[4, 5, -1], [9, -1, -1]], [10, 0], [0.5], greedy=False)
    assert copy == pytest.approx([copy_chance(10), copy_chance(10) * copy_chance(11), 0])
    assert block == pytest.approx([0.5, 0, 0])


def test_differing_drafters_each_lose():
    copy, block = one_request([[4, -1], [9, -1]], [10, 0], [0.5], greedy=True)
    c = copy_chance(10)
    assert [copy[0], block[0]] == pytest.approx([c / (2 - c), (1 - c) / (2 - c)], rel=1e-5)


def test_agreeing_drafters_share_the_higher_estimate():
    copy, block = one_request([[4, -1], [4, -1]], [2, 0], [0.75], greedy=True)
    assert copy[0] == block[0] == pytest.approx(0.75)


@pytest.mark.parametrize("odd", [math.nan, -1.0, -math.inf])
@pytest.mark.parametrize("greedy", [True, False])
def test_a_confidence_that_is_no_probability_counts_as_none(odd, greedy):
    copy, block = one_request([[4, -1], [9, -1]], [10, 0], [odd], greedy)
    assert [copy[0], block[0]] == pytest.approx([copy_chance(10), 0], abs=1.1e-4)


def test_a_copy_ends_at_an_id_outside_the_vocabulary():
    copy, _ = one_request([[4, -1, 6], [9, -1, -1]], [200, 0], [0.1], greedy=True)
    assert copy[0] > 0.9
    assert copy[1:] == [0, 0]


def test_the_runner_up_counts_until_it_parts():
    copy, _ = one_request([[4, 5, 6], [9, -1, -1]], [10, 0], [0.5], greedy=False, seconded=2)
    chances = torch.tensor([copy_chance(10, 0.5), copy_chance(11, -2), copy_chance(12)])
    assert copy == pytest.approx(chances.cumprod(0).tolist())


@pytest.mark.parametrize(("second", "first"), [(5, 0.9), (6, copy_chance(2))])
def test_the_paper_lifts_only_a_copy_that_holds_the_whole_block(second, first):
    tokens = [[4, 5, 7], [4, -1, -1], [4, second, -1]]
    copy, _, block = one_request(tokens, [2, 0, 0], [0.9, 0.9], greedy=True, disagreement=False)
    assert copy[0] == pytest.approx(first)
    assert block[:2] == pytest.approx([0.9, 0.81])


def test_a_correction_moves_only_its_own_kind_of_token():
    step, model = ([[4, 5], [9, -1]], [10, 0], [0.5], False), plain_model()
    profile = priced(*step).profile[0]
    assert (profile[:, 0] >> KIND_SHIFT.value).tolist() == [7, 6]
    model.correction[cell_torch(profile[0, 0], 1)] = 1
    copy, block = one_request(*step, model=model)
    assert [copy[0], block[0]] == pytest.approx([copy_chance(10, 1), 0.5])


@given(st.integers(0, 2**32), st.integers(0, 4))
def test_a_sampled_tokens_price_reads_nothing_that_followed_from_it(seed, at):
    """Neither the block from `at` on, nor later confidences, nor later grafts."""
    candidates, confidence, _, _ = random_step(seed, 3, 5, 9)
    other, other_confidence, _, _ = random_step(seed + 1, 3, 5, 9)
    sampled, model = torch.zeros(3, dtype=torch.bool), random_model()
    candidates.tokens.clamp_(min=0)
    before = price_torch(candidates, confidence, sampled, model, True).survival
    for ours, theirs in zip(candidates[1:], other[1:], strict=True):
        ours[:, at + 1 :] = theirs[:, at + 1 :]
    candidates.tokens[:, at + 1 :, at:] = other.tokens[:, at + 1 :, at:].clamp(min=0)
    confidence[:, at + 1 :] = other_confidence[:, at + 1 :]
    after = price_torch(candidates, confidence, sampled, model, True).survival
    assert after[:, : at + 1].equal(before[:, : at + 1])
    assert after[..., : at + 1].equal(before[..., : at + 1])
