"""The policy's device work in graphs, on a padded batch, against the same run eagerly."""

import random

import torch
from torch.utils._pytree import tree_map

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.policy import Policy, Shape

SHAPE = Shape(pool=9, context=4096, vocab=500, gamma=7, chain=255, row_cap=1024)
CURVE = CostCurve(base_ms=6, verify_tokens=[0, 256], verify_ms=[0, 2])
BATCH, PADDED = 5, 8


def run(in_graphs):
    """Each request edits its prompt. DSpark knows the next three tokens. Gives every step's
    grants and accept lengths, and the histories."""
    rng, policy = random.Random(0), Policy(SHAPE, CURVE, torch.device("cuda"))
    prompts = [rng.choices(range(SHAPE.vocab), k=2000) for _ in range(PADDED + 1)]
    texts = [own + [t if rng.random() < 0.98 else 7 for t in own] + [0] * 1200 for own in prompts]
    texts, size = torch.tensor(texts).cuda(), PADDED if in_graphs else BATCH
    pool_indices = torch.tensor([*range(1, BATCH + 1), 0, 0, 0]).cuda()[:size]
    ahead, tier = torch.arange(SHAPE.gamma).cuda(), torch.arange(SHAPE.row_cap).int().cuda()

    def step():
        length = policy.history.length[pool_indices]
        block = texts[pool_indices[:, None], length[:, None] + ahead] * (ahead < 3)
        confidence = torch.where(ahead < 3, 0.9, 0.1).repeat(size, 1)
        proposal = policy.propose(pool_indices, block, confidence, pool_indices > 0, SHAPE.context)
        start = proposal.grants.start[:BATCH]
        request = torch.searchsorted(start, tier, right=True) - 1
        target_tokens = texts[pool_indices[request], length[request] + tier - start[request]]
        return proposal, policy.commit(proposal, target_tokens)

    policy.plan([1])
    step()
    if in_graphs:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            static = step()
    policy.reset()
    seen = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for pool_index in range(1, BATCH + 1):
            policy.admit(pool_index, prompts[pool_index], texts[pool_index, 2000], 4000)
        for _ in range(20):
            plan = policy.plan(range(1, BATCH + 1))
            results = (graph.replay() or static) if in_graphs else step()
            proposal, acceptance = tree_map(lambda field: field[:BATCH].clone(), results)
            policy.report(plan, proposal, acceptance)
            seen.append((proposal.grants.granted, acceptance.length))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for pool_index in range(1, BATCH + 1):
        length = policy.history.length[pool_index]
        assert length > 2300
        assert policy.history.tokens[pool_index, :length].long().equal(texts[pool_index, :length])
    return seen


def test_replayed_steps_are_the_eager_ones_and_neither_waits_for_the_device():
    torch.testing.assert_close(run(in_graphs=True), run(in_graphs=False), atol=0, rtol=0)
