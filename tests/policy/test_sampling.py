"""Sampled continuations have the target's distribution, through grafts and a tight budget."""

import itertools

import pytest
import torch
from scipy.stats import chisquare

from hspark_kernels.pack import BatchPositions, QueryOffsets, Rows, pack
from hspark_kernels.sample import COINS, rejection_sample
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.policy import Policy, Shape

VOCAB, GAMMA, LENGTH, RUNS = 3, 2, 4, 6000
PROMPT = [0, 1, 2, 2, 0, 0, 1, 1, 2, 1, 0, 2, 0, 1, 2, 1]
TARGET = torch.tensor([[0.2, 0.6, 0.2], [0.1, 0.3, 0.6], [0.5, 0.3, 0.2]])  # by the last token
DRAFTER = torch.tensor([[0.5, 0.3, 0.2], [0.2, 0.2, 0.6], [0.2, 0.6, 0.2]])
CONFIDENCE = torch.tensor([0.9, 0.2, 0.6])


def p_value(rows_each, looks_ahead, attention_ms=0):
    torch.manual_seed(0)
    curve = CostCurve(
        base_ms=10, verify_tokens=[0, RUNS], verify_ms=[0, 1], per_row_context_token_ms=attention_ms
    )
    policy = Policy(Shape(RUNS, 64, VOCAB, GAMMA, 4, 10**6), curve, torch.device("cpu"))
    pool_indices, anchor = torch.arange(RUNS), torch.full((RUNS,), PROMPT[-1])
    before = (
        pool_indices % 2 * (24 if attention_ms else 0)
    )  # more context, of which nothing is copied
    for pool_index in range(RUNS):
        policy.admit(pool_index, [VOCAB] * before[pool_index] + PROMPT[:-1], anchor[0], 64)
    for _ in range(LENGTH):
        text = anchor[:, None]
        for _ in range(GAMMA):
            text = torch.cat([text, DRAFTER[text[:, -1]].multinomial(1)], dim=1)
        plan = policy.plan(range(RUNS), int(RUNS * (1 + rows_each)))
        greedy = torch.full((RUNS,), looks_ahead)
        proposal = policy.propose(
            pool_indices, text[:, 1:], CONFIDENCE[text[:, :-1]], greedy, plan.span
        )
        chains, grants = proposal.chains, proposal.grants
        packed = Rows(*torch.zeros(len(Rows._fields), plan.tier, dtype=torch.int64))
        query_offsets = QueryOffsets(torch.zeros(RUNS).int(), torch.zeros(RUNS + 1).int())
        positions = BatchPositions(
            torch.zeros(RUNS, 5).int(), pool_indices, torch.zeros_like(pool_indices), anchor
        )
        pack(packed, query_offsets, positions, chains.tokens, chains.graft, grants, policy.width)
        target, drafter = TARGET[packed.token].log(), DRAFTER[text[:, :-1]].log()
        target_tokens = rejection_sample(
            target, drafter, torch.ones(RUNS), packed, torch.rand(plan.tier, COINS.value)
        )
        acceptance = policy.commit(proposal, target_tokens)
        policy.report(plan, proposal, acceptance)
        anchor = acceptance.bonus_token
    assert chains.graft.unique().tolist() == [0, 1, 2]

    outputs = policy.history.tokens.gather(1, before[:, None] + len(PROMPT) + torch.arange(LENGTH))
    paths = torch.tensor([(PROMPT[-1], *p) for p in itertools.product(range(VOCAB), repeat=LENGTH)])
    expected = TARGET[paths[:, :-1], paths[:, 1:]].prod(-1).double()
    seen = (outputs[:, None] == paths[:, 1:]).all(-1).sum(0)
    return chisquare(seen, expected / expected.sum() * RUNS).pvalue


@pytest.mark.parametrize("rows_each", [1.3, 4])
def test_continuations_have_the_targets_distribution(rows_each):
    assert p_value(rows_each, looks_ahead=False) > 0.01


def test_so_they_have_where_rows_are_priced_at_unequal_contexts():
    assert p_value(1.3, looks_ahead=False, attention_ms=2e-5) > 0.01


def test_the_check_catches_a_chooser_that_reads_the_sampled_tokens():
    assert p_value(4, looks_ahead=True) < 1e-6
