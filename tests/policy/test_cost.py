import json

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.speculative.dspark_components.dspark_sps import SpsAdditiveCostTable, SpsCostTable

from sglang_hspark.cost.curve import CostCurve, Load
from sglang_hspark.cost.routing import typical_experts
from sglang_hspark.cost.sps import curve_of_table
from sglang_hspark.cost.terms import stacked, terms_of, weighted, weights_of
from support.traces import H100, MOE

# The first file format. Every later release must open it whole.
STORED = {
    "base_ms": 5.0,
    "per_request_ms": 0.5,
    "per_context_token_ms": 0.001,
    "verify_tokens": [0, 100, 200],
    "verify_ms": [0.0, 1.0, 3.0],
    "tier_tokens": 16,
    "prefill_token_ms": 0.015,
}
EXPERTS = {"ms": 10, "tokens": [1, 4], "together": [2, 5], "apart": [2, 6.5]}
SECOND = STORED | {
    "version": 2,
    "per_row_context_token_ms": 0.0001,
    "draft_requests": [1, 3],
    "draft_ms": [2, 3],
    "draft_per_context_token_ms": 0.002,
    "experts": EXPERTS,
    "measured_on": {"model": "any"},
}
THIRD = SECOND | {
    "version": 3,
    "experts": None,
    "window": {"tokens": 100, "per_token_ms": 0.01, "per_row_token_ms": 0.002},
    "prefill_pass_ms": 12,
    "prefill_attention": 0.5,
    "after_prefill_ms": 2,
}


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "curve.json").write_bytes(text.encode(encoding))
    return CostCurve.load(tmp_path / "curve.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_curve_opens_however_it_was_saved(tmp_path, encoding):
    curve = load(tmp_path, json.dumps(STORED, indent=2).replace("\n", "\r\n"), encoding)
    assert {name: getattr(curve, name) for name in STORED} == STORED
    assert curve.step_ms(np.array([50, 150, 400]), 2, 1000) == pytest.approx([7.5, 9, 14])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_ms": -1}, "base_ms"),
        ({"base_ms": float("nan")}, "base_ms"),
        ({"base_ms": "5"}, "base_ms"),
        ({"base_msec": 5}, "base_msec"),
        ({"tier_tokens": 0}, "tier_tokens"),
        ({"verify_ms": [0, 1]}, "same length"),
        ({"verify_ms": [0, 2, 1]}, "verify_ms must not fall"),
        ({"verify_tokens": [0, 100, 100]}, "verify_tokens must rise"),
        ({"base_ms": 0, "per_request_ms": 0, "verify_ms": [0, 0, 1]}, "some time"),
    ],
)
def test_a_bad_curve_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, json.dumps(STORED | change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "version is 4"),
        ({"window": {"tokens": 0}}, "window.tokens"),
        ({"prefill_attention": -1}, "prefill_attention"),
        ({"lookup_ms": -5}, "lookup_ms"),
        ({"draft_ms": [1]}, "draft_requests and draft_ms need"),
        ({"draft_ms": [], "draft_requests": []}, "draft_requests and draft_ms need"),
        ({"experts": EXPERTS | {"tokens": [2, 4]}}, "start at 1"),
        ({"experts": EXPERTS | {"together": [2, 7]}}, "must not pass apart"),
        ({"experts": EXPERTS | {"apart": [2, 1]}}, "apart must not fall"),
    ],
)
def test_bad_fields_of_the_later_formats_are_refused(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, json.dumps(SECOND | change))


def test_the_second_format_by_hand(tmp_path):
    curve = load(tmp_path, json.dumps(SECOND))
    dense = 5 + 0.5 * 2 + 0.001 * 1000 + 0.04 + 0.0001 * 4 * 500
    # A chain of 2 wakes 3 experts, as 5 / 3 strangers would; two such chains wake 5.5.
    assert curve.step_ms(4, 2, 1000, drafts=False) == pytest.approx(dense + 5.5 * 10)
    assert curve.step_ms(4, 2, 1000) == pytest.approx(dense + 5.5 * 10 + 2.5 + 0.002 * 1000)
    # One anchor each. The empty rows read no context, and route as a third token.
    assert curve.charged_ms(Load(4, 2, 1000, False), np.array([1, 1])) == pytest.approx(
        dense + 49.9
    )


@pytest.mark.parametrize(
    ("stored", "charged"),
    [
        (STORED, [131.441, 127.48100000000001]),
        (SECOND, [1504.8685, 325.0321]),
        (SECOND | {"experts": None, "empty_row_ms": 0.001}, [1439.7355, 259.8971]),
    ],
)
def test_the_first_two_formats_charge_what_they_always_did(stored, charged):
    """Every row is charged for the mean context, and a prefill for its tokens alone."""
    curve, contexts = msgspec.convert(stored, CostCurve), np.array([100_000, 501, 20_000])
    steps = (272, True, np.array([1, 256, 8])), (48, False, np.array([30, 1, 2]))
    for (tier, drafts, rows), ms in zip(steps, charged, strict=True):
        step = curve.load_of(contexts, rows, tier=tier, drafts=drafts, after_prefill=True)
        assert curve.charged_ms(step, rows) == pytest.approx(ms, rel=1e-12)
    assert curve.prefill_ms(curve.prefill_of([0, 9000], [300, 100])) == 6


def test_the_third_format_by_hand(tmp_path):
    curve, rows = load(tmp_path, json.dumps(THIRD)), np.array([3, 1])
    step = curve.load_of(np.array([50, 1000]), rows, tier=10, drafts=False, after_prefill=True)
    full = 0.001 * 1050 + 0.0001 * (3 * 50 + 1000)
    sliding = 0.01 * (50 + 100) + 0.002 * (3 * 50 + 100)
    assert curve.charged_ms(step, rows) == pytest.approx(5 + 0.5 * 2 + 0.1 + full + sliding + 2)
    # On average, the new tokens see 1,020 others.
    attention = 0.001 * 1020 + 0.0001 * 40 * 1020 + 0.01 * 100 + 0.002 * 40 * 100
    prefill = curve.prefill_of([1000], [40])
    assert curve.prefill_ms(prefill) == pytest.approx(12 + 0.015 * 40 + 0.5 * attention)


def test_an_older_curve_of_a_cpu_opens_whole_and_charges_its_empty_rows(tmp_path):
    older = {"version": 2, "empty_row_ms": 0.001, "lookup_ms": 2}
    curve, whole = (load(tmp_path, json.dumps(STORED | more)) for more in (older, {}))
    assert msgspec.to_builtins(curve) == STORED | older
    charged = curve.charged_ms(Load(104, 2, 50), np.array([1, 3]))
    assert charged == pytest.approx(whole.step_ms(4, 2, 50) + 0.1)


def test_a_curve_in_rows_alone_agrees_where_it_was_profiled():
    requests = np.array([1, 2, 8, 64, 500])
    blind = MOE.in_rows_alone(8)
    assert blind.step_ms(8 * requests, requests, 0) == pytest.approx(
        MOE.step_ms(8 * requests, requests, 0)
    )
    assert MOE.step_ms(8, 1, 0) < blind.step_ms(8, 8, 0) < MOE.step_ms(8, 8, 0)


@given(st.integers(1, 300), st.integers(0, 5000), st.integers(0, 10**6), st.booleans())
def test_terms_and_weights_give_the_curves_own_times(requests, draft_rows, context, drafts):
    step = Load(requests + draft_rows, requests, context, drafts, requests + draft_rows // 3)
    step = step._replace(after_prefill=not drafts, skew=0.7, windowed=context // 2, row_windowed=60)
    sparing = msgspec.convert(SECOND | {"empty_row_ms": 0.001, "lookup_ms": 2}, CostCurve)
    for curve in (*msgspec.convert([SECOND, THIRD], list[CostCurve]), sparing, H100, MOE):
        weights, ms = weights_of(curve), curve.step_ms(*step)
        assert terms_of(curve, stacked([step])) @ weights == pytest.approx(ms)
        assert weighted(curve, 2 * weights).step_ms(*step) == pytest.approx(2 * ms, rel=1e-3)


@pytest.mark.parametrize(("experts", "top_k"), [(2, 1), (8, 2), (32, 8), (128, 8), (512, 10)])
def test_a_chain_wakes_fewer_experts_than_as_many_requests(experts, top_k):
    model = typical_experts(experts, top_k)
    assert top_k == model.touched(1, 1) < model.touched(4, 1) < model.touched(4, 4) <= experts


def test_dsparks_tables_become_curves():
    speeds = SpsCostTable([8, 64, 128, 256], [200, 100, 125, 50], 512)
    assert curve_of_table(speeds).step_ms(np.array([8, 64, 192]), 4, 0) == pytest.approx([5, 8, 14])
    parts = SpsAdditiveCostTable(0.004, [1, 11], [0.001, 0.002], [8, 108], [0, 0.01])
    seconds = parts.step_time(num_reqs=6, budget=52)
    assert curve_of_table(parts).step_ms(58, 6, 0) == pytest.approx(1e3 * seconds)
    rows = np.arange(8, 4000, 8)
    long = curve_of_table(SpsCostTable(rows.tolist(), (1e3 / (5 + rows / 100)).tolist(), 4000))
    assert len(long.verify_tokens) == 16
    assert long.step_ms(rows, 1, 0) == pytest.approx(5 + rows / 100)
    assert curve_of_table(SpsCostTable([1], [1], 512)) is None
    with pytest.raises(ValueError, match="above 0"):
        curve_of_table(SpsCostTable([1, 2], [1, 0], 512))


def test_the_bend_in_an_moes_table_goes_to_its_experts():
    truth = msgspec.structs.replace(MOE, per_request_ms=0, verify_tokens=[0, 128, 256])
    truth = msgspec.structs.replace(truth, verify_ms=[0, 1, 2])
    rows = 8 * 2 ** np.arange(8)
    table = SpsCostTable(rows.tolist(), (1e3 / truth.step_ms(rows, rows // 8, 0)).tolist(), 2048)
    curve = curve_of_table(table, typical_experts(128, 8))
    assert curve.step_ms(rows, 1, 0) == pytest.approx(truth.step_ms(rows, 1, 0), rel=0.01)
