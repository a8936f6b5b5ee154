"""Tiers, and the memory that they take."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_hspark.policy.config import DSPARK, HSPARK
from sglang_hspark.policy.policy import Shape
from sglang_hspark.policy.tiers import MOST_ROWS, even_row_cap, even_widths, tiers_up_to
from sglang_hspark.target import memory

QWEN3_4B = SimpleNamespace(
    vocab_size=151936,
    hidden_size=2560,
    context_len=40960,
    hf_config=SimpleNamespace(architectures=["Qwen3ForCausalLM"]),
    dtype=torch.bfloat16,
    hf_text_config=SimpleNamespace(intermediate_size=9728),
)
BATCH, WIDTH, CONTEXT, GB = 128, 256, 40960, 10**9


@given(st.integers(1, MOST_ROWS))
def test_padding_wastes_at_most_8_rows_or_12_percent(row_cap):
    tiers, rows = tiers_up_to(row_cap, 8), np.arange(1, row_cap + 1)
    tier = tiers[tiers.searchsorted(rows)]
    assert (tier - rows <= np.maximum(8, 0.12 * tier)).all()
    assert tiers[-1] == row_cap


def added_bytes(free):
    """To stock DSPARK's, which holds float32 logits, their source and activations for 8 rows a
    request. The history and the attention's KV slots are int32 a token of context."""
    row = memory.bytes_per_row(QWEN3_4B, torch.bfloat16, tapped_layers=5)
    cap = memory.row_cap(free, row, BATCH, WIDTH)
    shape = Shape(BATCH + 1, CONTEXT, QWEN3_4B.vocab_size, 7, WIDTH - 1, cap)
    logits = 4 * shape.vocab * memory.shared_logits_rows(shape, torch.bfloat16)
    activations = cap * (row - 2 * shape.vocab)
    tables = 4 * shape.pool * CONTEXT * 8
    return logits + activations + tables - 8 * BATCH * (row + 4 * shape.vocab)


def test_under_3_gb_is_added_and_less_on_a_small_card():
    assert added_bytes(70 * GB) == added_bytes(10 * GB) < 3 * GB
    assert added_bytes(3 * GB) < 0.5 * GB


@pytest.mark.parametrize(("requests", "cap"), [(2, 128), (500, 500)])
def test_with_no_memory_a_tier_still_holds_a_chain_and_every_anchor(requests, cap):
    assert memory.row_cap(0, 10**6, requests, 128) == cap


@pytest.mark.parametrize(("cap", "dtype"), [(None, torch.half), (30.0, torch.float32)])
def test_logits_are_kept_in_the_models_type_unless_they_are_finer(cap, dtype):
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].final_logit_softcapping = cap
    assert memory.logits_dtype(model, torch.half) == dtype


@pytest.mark.parametrize(
    ("gamma", "chain", "config", "widths"),
    [
        (3, 255, HSPARK, (4, 16)),
        (3, 7, HSPARK, (4, 8)),
        (15, 255, HSPARK, (16,)),
        (20, 255, HSPARK, (21,)),
        (7, 15, DSPARK, (8,)),
        (1, 15, DSPARK, (2, 3)),
    ],
)
def test_even_widths_are_the_blocks_and_one_for_copies(gamma, chain, config, widths):
    assert even_widths(gamma, chain, config) == widths


@pytest.mark.parametrize(
    ("affordable", "requests", "cap"), [(768, 48, 768), (8192, 200, 1024), (100, 301, 1216)]
)
def test_the_top_even_tier_holds_every_request_at_the_narrow_width(affordable, requests, cap):
    assert even_row_cap(affordable, requests, (4, 16)) == cap
