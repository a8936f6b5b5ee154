"""The self-check's requests and slots, under limits and in pools that no server here has."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from sglang_hspark.worker.self_check.scene import Limits, Span, requests_of, rows_within
from sglang_hspark.worker.self_check.slots import POISON, BorrowedSlots

PAGE, SLOTS = 4, 64
SIZES = st.sampled_from([1, 7, 16, 40, 64, 200, 300, 1024, 9000, 200_000])


@settings(max_examples=500)
@given(st.integers(1, 5), st.integers(3, 256), st.integers(0, 400), SIZES, SIZES, SIZES, SIZES)
def test_the_requests_keep_every_limit(most, width, spare, context, slots, page, window):
    row_cap, limits = max(most, width) + spare, Limits(context, slots, page, block=8)
    requests = requests_of(rows_within(most, width, row_cap), [Span(window), Span()], limits)
    assert len(requests) <= most
    assert requests or min(context, slots // page * page) < 16
    assert sum(own.slots for own in requests) <= slots
    assert all(sum(own.rows[step] for own in requests) <= row_cap for step in range(2))
    for own in requests:
        assert own.context >= 1
        assert own.slots % page == 0
        assert all(1 <= rows <= width for rows in own.rows)
        committed = own.context + own.accepts + 1
        assert committed + max(*own.rows, limits.block) <= min(own.slots, context)


@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize("span", [Span(127), Span(4095), Span(chunk=8192)])
def test_the_longest_request_passes_a_page_and_the_span(page, span):
    limits = Limits(131072, 500_000, page, block=8)
    *others, longest = requests_of(rows_within(48, 256, 8192), [Span(), span], limits)
    first, last = longest.context, longest.context + longest.rows[0] - 1
    assert (len(others), longest.rows[1]) == (2, 256)
    assert first // page < last // page
    assert span.first_seen(first) < span.first_seen(last)


def windowed(**sizes):
    layers = {"swa_attention_layer_ids": [1], "full_attention_layer_ids": [0]}
    pool = SWAKVPool(size_swa=SLOTS, head_num=2, head_dim=8, **layers, **sizes)
    pool.register_mapping(torch.zeros(SLOTS + PAGE + 1, dtype=torch.int64))
    return pool


def latent(**sizes):
    ranks = {"kv_lora_rank": 8, "qk_rope_head_dim": 4}
    return MLATokenToKVPool(layer_num=2, enable_memory_saver=False, **ranks, **sizes)


def dense(**sizes):
    return MHATokenToKVPool(layer_num=2, enable_memory_saver=False, head_num=2, head_dim=8, **sizes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("kind", "by_head"), [(dense, 0), (dense, 1), (windowed, 0), (latent, 0)])
def test_poison_goes_to_its_slots_alone_and_is_taken_away(monkeypatch, kind, by_head, dtype):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", str(by_head))
    pool = kind(size=SLOTS, page_size=PAGE, dtype=dtype, device="cpu")
    table = SimpleNamespace(req_to_token=torch.zeros(4, 30, dtype=torch.int32))
    runner = SimpleNamespace(token_to_kv_pool=pool, page_size=PAGE, req_to_token_pool=table)
    slots = BorrowedSlots(runner, [8, 24])
    assert table.req_to_token[2, :24].tolist() == slots.of_request[1]

    def poisoned(layer):
        values = pool.get_value_buffer(layer).float()
        values = values.transpose(1, 2).flatten(0, 1) if by_head else values
        return (values == POISON).flatten(1).all(1).nonzero().flatten().tolist()

    wanted = some = slots.of_request[1][3:9]
    if kind is windowed:
        wanted = pool.translate_loc_from_full_to_swa(torch.tensor(some)).tolist()
        assert set(wanted) != set(some)
    with slots.poisoned([1], some):
        assert (poisoned(0), poisoned(1)) == ([], sorted(wanted))
    assert poisoned(1) == []

    with slots.poisoned([0, 1], some):
        slots.give_back([0, 1])
        assert poisoned(0) == poisoned(1) == []
    assert not table.req_to_token.any()
    assert kind is not windowed or not pool.full_to_swa_index_mapping.any()
