"""The KV reserve, for requests that gain what their widths allow, a step ahead of the host."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_hspark.policy.policy import Shape
from sglang_hspark.worker import reserve

SHAPE = Shape(pool=3, context=10**6, vocab=9, gamma=7, chain=255, row_cap=512)


def request(*copied):
    req = SimpleNamespace(
        origin_input_ids=[0] * 100,
        sampling_params=SimpleNamespace(max_new_tokens=10**6),
        kv=SimpleNamespace(kv_allocated_len=100, kv_committed_len=100),
    )
    for tokens in copied:
        reserve.note_copied(req, tokens)
    return req


@pytest.mark.parametrize(
    ("free", "others_wait", "widths"),
    [(10**5, False, [256, 256]), (432, True, [8, 58]), (32, False, [8, 8])],
)
def test_only_copies_stay_wide_when_slots_are_wanted(free, others_wait, widths):
    reqs = [request(7, 0, 1), request(40, 0, 1)]
    reserve.set_widths(reqs, free, others_wait, SHAPE)
    assert reserve.take_widths(reqs) == widths


@given(st.integers(0, 2**32))
def test_no_step_writes_past_its_reserve(seed):
    rng, req, length = random.Random(seed), request(), 100
    for _ in range(30):
        reserve.set_widths([req], rng.choice([0, 300, 5000]), rng.random() < 0.3, SHAPE)
        req.kv.kv_allocated_len = reserve.reach(req)
        [width] = reserve.take_widths([req])
        assert length + max(width, 8) <= req.kv.kv_allocated_len
        req.kv.kv_committed_len, length = length, length + rng.choice([1, width])
