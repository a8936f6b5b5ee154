"""Ragged attention on FlashInfer's kernel, from our work list."""

import random

import pytest
import torch
import torch.nn.functional as F

POOL, CONTEXT = 40_000, 9000


@pytest.fixture(scope="module")
def wrapper():
    pytest.importorskip("flashinfer")
    from sglang_hspark.attention import wrapper

    return wrapper


def build(wrapper, tier, max_batch, window=-1, group=4):
    heads = wrapper.Heads(2 * group, 2, 128, torch.half, torch.half, window)
    size = wrapper.workspace_bytes(heads, tier, max_batch, "cuda")
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")  # NaN
    kv_slots = torch.randint(
        POOL, (max_batch * (CONTEXT + tier),), dtype=torch.int32, device="cuda"
    )
    return wrapper.RaggedAttention(heads, tier, max_batch, workspace, kv_slots)


def random_batch(rng, rows, max_batch):
    count = torch.zeros(max_batch, dtype=torch.int32)
    cuts = sorted(rng.sample(range(1, rows), rng.randrange(min(rows, max_batch))))
    count[: len(cuts) + 1] = torch.tensor([0, *cuts, rows]).diff()
    return torch.randint(rng.choice([2, 200, CONTEXT]), (max_batch,)), count


def sdpa(attention, q, k, v, before, count, causal):
    out, first, first_slot = torch.zeros_like(q, dtype=torch.float32), 0, 0
    for old, new in zip(before.tolist(), count.tolist(), strict=True):
        if new:
            own = attention.kv_slots[first_slot : first_slot + old + new]
            behind = (old + torch.arange(new)[:, None] - torch.arange(old + new)).cuda()
            seen = (behind >= 0) | (not causal)
            seen &= (behind <= attention.heads.window) | (attention.heads.window < 0)
            heads = (x.transpose(0, 1).float() for x in (q[first : first + new], k[own], v[own]))
            result = F.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
            out[first : first + new] = result.transpose(0, 1)
            first, first_slot = first + new, first_slot + old + new
    return out


@pytest.mark.parametrize(("tier", "max_batch"), [(1, 1), (8, 8), (7, 1), (128, 49), (1024, 20)])
@pytest.mark.parametrize(("window", "group"), [(-1, 4), (-1, 1), (100, 3)])
@pytest.mark.parametrize("causal", [True, False])
def test_a_replayed_graph_attends_as_sdpa_does(wrapper, tier, max_batch, window, group, causal):
    if window >= 0 and not causal and tier > 8:
        pytest.skip("only the drafter sees ahead, and its block is short")
    torch.manual_seed(0)
    rng, attention = random.Random(0), build(wrapper, tier, max_batch, window, group)
    q = torch.randn(tier, 2 * group, 128, device="cuda").half()
    k, v = torch.randn(2, POOL, 2, 128, device="cuda").half()
    before, count = (x.cuda() for x in random_batch(rng, tier, max_batch))

    def attend():
        attention.schedule(before, count)
        return attention.wrapper.forward(q, (k, v), causal=causal, window_left=window)

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    for rows in (tier, 1, *(rng.randint(1, tier) for _ in range(4))):
        lengths = random_batch(rng, rows, max_batch)
        torch._foreach_copy_([before, count], lengths)
        out.fill_(torch.nan)
        graph.replay()
        wanted = sdpa(attention, q, k, v, *lengths, causal)
        torch.testing.assert_close(out.float(), wanted, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(("tier", "max_batch"), [(8, 8), (72, 3), (8192, 192)])
def test_the_plan_is_flashinfers_own(wrapper, tier, max_batch):
    rng, attention = random.Random(0), build(wrapper, tier, max_batch)
    for _ in range(20):
        attention.check(*random_batch(rng, tier, max_batch))


def test_the_check_catches_another_plan(wrapper):
    attention = build(wrapper, 8, 1)
    attention.tiling = attention.tiling._replace(at_once=2)
    with pytest.raises(AssertionError, match="not FlashInfer's"):
        attention.check(torch.tensor([CONTEXT]), torch.tensor([8]))
