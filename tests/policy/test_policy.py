"""The policy against a scripted target: one whose output is known in advance."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.config import DSPARK, PAPER
from sglang_hspark.policy.policy import Policy, Shape
from sglang_hspark.policy.respelling import room_for

GAMMA, VOCAB = 7, 5000
CHEAP = CostCurve(base_ms=6, verify_tokens=[0, 256], verify_ms=[0, 2])
DEAR = CostCurve(base_ms=6, verify_tokens=[0, 256], verify_ms=[0, 512])
DEAR_AS_A_CPU = CostCurve(base_ms=40, verify_tokens=[0, 256], verify_ms=[0, 256])


def new_policy(curve=CHEAP, chain=127, row_cap=4096, **options):
    shape = Shape(5, 2048, VOCAB, GAMMA, chain, row_cap)
    return Policy(shape, curve, torch.device("cpu"), **options)


def test_a_shape_knows_what_its_history_will_take():
    policy = new_policy()
    respellings = 4 * policy.shape.pool * room_for(policy.shape.context)
    assert policy.shape.history_bytes == policy.history.table.nbytes + respellings


def admit(policy, pool_index, prompt, output):
    policy.admit(pool_index, prompt, torch.tensor(output[0]), len(prompt) + len(output))


def step(policy, futures, drafter_knows=0, padding=0):
    """Advances `futures`, each request's tokens still to come. The first few drafts are right."""
    pool_indices = list(futures)
    plan = policy.plan(pool_indices)
    block = [(own[:drafter_knows] + [VOCAB - 1] * GAMMA)[:GAMMA] for own in futures.values()]
    confidence = torch.where(torch.arange(GAMMA) < drafter_knows, 0.95, 0.05).repeat(
        len(pool_indices), 1
    )
    greedy = torch.ones(len(pool_indices), dtype=torch.bool)
    inputs = [torch.tensor(pool_indices), torch.tensor(block), confidence, greedy]
    inputs[0] = F.pad(inputs[0], (0, padding), value=4)
    inputs[1:] = [torch.cat([own, *[own[:1]] * padding]) for own in inputs[1:]]
    padded = policy.propose(*inputs, plan.span)
    proposal = tree_map(lambda field: field[: len(pool_indices)], padded)
    granted = dict(zip(pool_indices, proposal.grants.granted.tolist(), strict=True))
    target_tokens = [
        token
        for pool_index in pool_indices
        for token in futures[pool_index][: granted[pool_index] + 1]
    ]
    assert len(target_tokens) == sum(granted.values()) + len(pool_indices) <= plan.tier
    assert plan.span >= policy.history.length[pool_indices].max()
    acceptance = tree_map(
        lambda own: own[: len(pool_indices)], policy.commit(padded, torch.tensor(target_tokens))
    )
    policy.report(plan, proposal, acceptance)
    for pool_index, accept_lengths in zip(pool_indices, acceptance.length.tolist(), strict=True):
        futures[pool_index] = futures[pool_index][accept_lengths:]
        if not futures[pool_index]:
            del futures[pool_index]
    return SimpleNamespace(plan=plan, **proposal._asdict())


def serve(policy, prompt, output, **drafter):
    admit(policy, 1, prompt, output)
    futures, proposals = {1: output[1:]}, []
    while futures:
        proposals.append(step(policy, futures, **drafter))
    return proposals


@given(st.integers(0, 2**32), st.sampled_from([7, 20, 127]), st.sampled_from([1, 16, 4096]))
def test_the_history_ends_as_prompt_and_output(seed, chain, row_cap):
    rng, policy = random.Random(seed), new_policy(chain=chain, row_cap=row_cap)
    texts, futures = {}, {}
    for pool_index in rng.sample(range(4), 3):
        prompt = rng.choices(range(rng.choice([2, 900])), k=rng.randint(1, 60))
        output = [t if rng.random() < 0.9 else rng.randrange(900) for t in prompt * 2]
        admit(policy, pool_index, prompt, output)
        texts[pool_index], futures[pool_index] = prompt + output, output[1:]
        step(policy, futures)
    while futures:
        assert step(policy, futures, rng.randint(0, GAMMA)).plan.tier <= max(row_cap, 3)
    for pool_index, text in texts.items():
        assert (
            policy.history.tokens[pool_index, : policy.history.length[pool_index]].tolist() == text
        )


def test_padding_changes_nothing():
    text = list(range(300))
    edited = [t + 1000 if t % 40 == 25 else t for t in text]
    plain, padded = (serve(new_policy(), text, edited, drafter_knows=3, padding=n) for n in (0, 3))
    for ours, theirs in zip(plain, padded, strict=True):
        torch.testing.assert_close((ours.chains, ours.grants), (theirs.chains, theirs.grants))


def test_a_long_copy_takes_few_steps():
    text = list(range(1000))
    assert len(serve(new_policy(), text, text)) <= 12


def test_copies_that_a_limit_cut_short_do_not_slow_later_ones():
    policy, text = new_policy(DEAR_AS_A_CPU), list(range(1000))
    for _ in range(20):
        serve(policy, text, text[:80])
        step(policy, {1: [0] * 9})  # under overlap scheduling, an ended request runs once more
    later, first = (serve(own, text, text[:400]) for own in (policy, new_policy(DEAR_AS_A_CPU)))
    assert len(later) <= len(first)


def test_a_graft_crosses_an_edit_and_copies_on_in_one_step():
    text = list(range(600))
    edited = [t + 1000 if t % 50 == 25 else t for t in text]
    proposals = serve(new_policy(), text, edited, drafter_knows=4)
    assert any(p.chains.graft > 0 and p.grants.granted > 20 for p in proposals)
    assert len(proposals) < len(serve(new_policy(), text, edited, drafter_knows=0))


def test_dear_slots_shorten_the_chains():
    text = list(range(400))
    cheap, dear = (serve(new_policy(curve), text, text) for curve in (CHEAP, DEAR))
    assert max(p.plan.tier for p in dear) < 128 <= max(p.plan.tier for p in cheap)
    cheap, dear = (serve(new_policy(curve, config=PAPER), text, text) for curve in (CHEAP, DEAR))
    assert dear[-1].plan.price > 2 * cheap[-1].plan.price


def test_the_budget_goes_to_the_request_that_copies():
    policy, text, novel = new_policy(), list(range(900)), list(range(1000, 1900))
    admit(policy, 0, text, novel)
    admit(policy, 3, text, text)
    futures = {0: novel[1:], 3: text[1:]}
    granted = [step(policy, futures).grants.granted.tolist() for _ in range(6)][-1]
    assert granted[0] <= 2
    assert granted[1] > 100


def test_the_plan_knows_nothing_of_the_last_step():
    def tiers(second_step_copies):
        policy, text = new_policy(), list(range(900))
        admit(policy, 1, text, text)
        futures = {1: text[1:]}
        seen = [step(policy, futures).plan.tier for _ in range(4)]
        if not second_step_copies:
            futures[1] = list(range(2000, 2900))
        return seen + [step(policy, futures).plan.tier for _ in range(4)]

    # Step 4 meets the change, step 5 is the first to propose for it, and step 7 plans for it.
    assert tiers(True)[:6] == tiers(False)[:6]
    assert tiers(True)[7] > tiers(False)[7]


def test_a_row_keeps_nothing_of_its_last_owner():
    """Whether or not the next request guesses the last one's text, it is served alike."""
    secret, served = list(range(100, 700)), []
    for text in (secret, [token + 1000 for token in secret]):
        serve(policy := new_policy(), text, text)
        served.append(serve(policy, secret[:5], secret[5:40]))
    for ours, theirs in zip(*served, strict=True):
        assert ours.plan.tier == theirs.plan.tier
        torch.testing.assert_close(ours.chains, theirs.chains, atol=0, rtol=0)


def test_a_reset_forgets_all_that_was_learned():
    text = list(range(400))
    edited, used = [t + 1000 if t % 20 == 9 else t for t in text], new_policy()
    first = serve(used, text, edited)
    second = serve(used, text, edited)
    assert not first[3].chains.survival.equal(second[3].chains.survival)
    places = [field.data_ptr() for field in used.model]
    used.reset()
    assert [field.data_ptr() for field in used.model] == places
    for ours, theirs in zip(first, serve(used, text, edited), strict=True):
        torch.testing.assert_close((ours.chains, ours.grants), (theirs.chains, theirs.grants))


def test_an_overconfident_drafter_is_found_out():
    policy, novel = new_policy(), list(range(1000, 1300))
    admit(policy, 1, [1, 2], novel)
    wrong, sure, pool_indices = (
        torch.full((1, GAMMA), 7),
        torch.full((1, GAMMA), 0.95),
        torch.tensor([1]),
    )
    chances = []
    for token in novel[1:60]:
        plan = policy.plan([1])
        proposal = policy.propose(pool_indices, wrong, sure, torch.tensor([True]), plan.span)
        policy.report(plan, proposal, policy.commit(proposal, torch.full((plan.tier,), token)))
        chances.append(proposal.chains.survival[0, 0].item())
    assert chances[0] == pytest.approx(0.95)
    assert chances[-1] < 0.05


@pytest.mark.parametrize(("config", "longest"), [(PAPER, 15), (DSPARK, GAMMA)])
def test_the_baselines_neither_graft_nor_learn(config, longest):
    text, policy = list(range(600)), new_policy(chain=15, config=config)
    edited = [t + 1000 if t % 50 == 25 else t for t in text]
    proposals = serve(policy, text, edited, drafter_knows=5)
    assert max((p.chains.tokens >= 0).sum() for p in proposals) == longest
    assert all(p.grants.granted <= p.chains.graft for p in proposals if p.chains.graft > 0)
    assert not policy.model.correction.any()


@pytest.mark.parametrize("odd", [VOCAB, 2**40 + 7, -5])
def test_an_id_outside_the_vocabulary_is_never_drafted(odd):
    prompt = [*range(50), odd, *range(51, 100)]
    for proposal in serve(new_policy(), prompt, list(range(100))):
        drafted = proposal.chains.tokens[0, : proposal.grants.granted[0]].numpy()
        assert np.isin(drafted, [*range(50), *range(51, 100), VOCAB - 1]).all()
