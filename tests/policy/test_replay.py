import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.config import CONFIGS, DSPARK, HSPARK, PAPER
from sglang_hspark.policy.policy import Policy
from sglang_hspark.replay.files import read_traces
from sglang_hspark.replay.reliability import Reliability
from sglang_hspark.replay.replay import Oracle, evenly, queue_of, shape_for, steps
from support.traces import H100, SHIPPED_TRACES, edit, replayed, totals_of, trace_of


def test_the_clock_by_hand():
    curve = CostCurve(
        base_ms=10,
        per_request_ms=1,
        per_context_token_ms=0.5,
        verify_tokens=[0, 8],
        verify_ms=[0, 2],
        prefill_token_ms=0.25,
    )
    # The first token comes with the prefill, eight with a step, and the last two with another.
    traces = [trace_of([1] * 4, list(range(10, 21)), skill=1), trace_of([1] * 8, [5])]
    totals = totals_of(traces, 1, DSPARK, curve)
    assert totals.ms == pytest.approx((4 + 8) * 0.25 + (13 + 5 * 0.5) + (13 + 13 * 0.5))
    assert (totals.tokens, totals.accept_length) == (12, 6)
    assert totals.tokens_per_second == pytest.approx(12_000 / totals.ms)


def test_requests_that_are_admitted_together_share_a_pass_of_prefill():
    traces = [trace_of([1] * 40, list(range(10, 19)), skill=1)] * 4
    dear = replace(H100, prefill_pass_ms=100, after_prefill_ms=1)
    for batch, passes in (1, 4), (2, 2):
        plain, more = (totals_of(traces, batch, DSPARK, curve).ms for curve in (H100, dear))
        assert more - plain == pytest.approx(101 * passes)


@pytest.mark.parametrize(("version", "seen"), [(2, 10 * 506), (3, 8 * 11 + 2 * 1001)])
def test_a_row_is_charged_for_its_own_context_from_the_third_format_on(version, seen):
    flat = CostCurve(version=version, base_ms=1e6, verify_tokens=[0, 8], verify_ms=[0, 0])
    short = trace_of([1] * 10, list(range(10, 19)), skill=1)
    long = replace(trace_of([1] * 1000, [5, 6, 7]), draft_confidence=[[1, 0, 0, 0, 0, 0, 0]] * 3)
    first, *_ = replayed([short, long], 2, DSPARK, replace(flat, per_row_context_token_ms=1))
    assert first.proposal.grants.granted.tolist() == [7, 1]
    assert first.ms == pytest.approx(1e6 + seen, abs=1e-6)


def replayed_evenly(traces, batch, curve):
    shape = evenly(shape_for(traces, batch, HSPARK.chain), HSPARK)
    return list(steps(Policy(shape, curve, torch.device("cpu")), traces))


def test_even_verification_is_charged_for_rows_that_hold_no_token():
    flat = CostCurve(base_ms=1e6, verify_tokens=[0, 8], verify_ms=[0, 0])
    doubtful = [trace_of([1] * 10, [5, 6, 7], skill=0, gamma=15)] * 2
    first, *_ = replayed_evenly(doubtful, 2, replace(flat, per_row_context_token_ms=1))
    assert first.proposal.grants.granted.tolist() == [0, 0]
    assert first.ms == pytest.approx(1e6 + 2 * 16 * 11, abs=1e-6)


@pytest.mark.parametrize(("copies", "width"), [(True, 16), (False, 4)])
def test_even_steps_are_wide_only_where_copies_pay(copies, width):
    texts = [list(range(1000 * at, 1000 * at + 400)) for at in range(1, 17)]
    traces = [trace_of(text if copies else [1], text, gamma=3) for text in texts]
    widths = [step.plan.width for step in replayed_evenly(traces, 16, H100)]
    assert widths.count(width) > 0.8 * len(widths)


def test_cached_tokens_are_context_but_cost_no_prefill():
    traces = [trace_of([1] * 400, list(range(10, 40))), trace_of([1] * 80, [5])]
    cached = [replace(trace, cached_tokens=len(trace.prompt_ids) - 5) for trace in traces]
    saved_ms = totals_of(traces).ms - totals_of(cached).ms
    assert saved_ms == pytest.approx((395 + 75) * H100.prefill_token_ms)
    assert saved_ms > 0


@pytest.mark.parametrize(("traces", "batch", "length"), [(5, 1, 5), (3, 1, 6), (3, 32, 129)])
def test_the_queue_repeats_the_file_whole(traces, batch, length):
    assert queue_of(range(traces), batch) == [at % traces for at in range(length)]


@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 9, 70]), max_size=6), st.integers(1, 4), st.integers(1, 9))
def test_every_token_is_emitted_once(lengths, batch, gamma):
    text = [token % 23 for token in range(70)]
    traces = [trace_of(text[: n // 2], text[:n], gamma=gamma) for n in [*lengths, 5, *lengths]]
    assert totals_of(traces, batch).tokens == 2 * sum(lengths) + 5


def decisions(step):
    return step.plan.tier, step.plan.price, step.proposal.chains, step.proposal.grants


def with_another_future(kind, config, cut, longer):
    """The steps up to the first that could emit the token at `cut`, with and without a change to
    it and to all after it. Blocks drafted before it stay, as a drafter's cannot depend on it."""
    traces = [edit(0, lines=30), edit(1, lines=30)]
    own = traces[0]
    other = trace_of(own.prompt_ids, own.output_ids[:cut] + list(range(4000, 4001 + longer)))
    other = replace(
        other,
        draft_ids=own.draft_ids[: cut + 1] + other.draft_ids[cut + 1 :],
        draft_confidence=own.draft_confidence[: cut + 1] + other.draft_confidence[cut + 1 :],
    )
    runs = (replayed([first, traces[1]], 2, config, kind=kind) for first in (own, other))
    done = 1
    for ours, theirs in zip(*runs, strict=False):
        yield decisions(ours), decisions(theirs)
        if (done := done + ours.acceptance.length[0]) > cut:
            return
    raise AssertionError("the change was never reached")


@pytest.mark.parametrize("policy", CONFIGS)
@pytest.mark.parametrize(("cut", "longer"), [(40, 0), (131, 300)])
def test_a_traces_future_changes_no_earlier_decision(policy, cut, longer):
    for ours, theirs in with_another_future(Policy, CONFIGS[policy], cut, longer):
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_the_check_catches_the_oracle():
    pairs = with_another_future(Oracle, HSPARK, 131, 300)
    assert any(not ours[2].survival.equal(theirs[2].survival) for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("policy", "batch", "recorded"),
    [("hspark", 1, 960), ("hspark", 4, 3066), ("hspark", 32, 12768), ("paper", 4, 2452)],
)
def test_the_shipped_traces_replay_no_slower_than_they_did(policy, batch, recorded):
    """Tokens per second on the curve's clock, which no load on this machine can move. A real
    model and drafter wrote these traces. Raise a figure when the policy gains."""
    queue = queue_of(read_traces(SHIPPED_TRACES), batch)
    assert totals_of(queue, batch, CONFIGS[policy]).tokens_per_second >= 0.99 * recorded


@pytest.fixture(scope="module")
def edits():
    return [edit(seed) for seed in range(12)]


def test_the_order_of_the_policies_on_edits(edits):
    dspark, paper, hspark = (totals_of(edits, 3, config) for config in (DSPARK, PAPER, HSPARK))
    oracle = totals_of(edits, 3, kind=Oracle)
    assert 1.2 * dspark.tokens_per_second < paper.tokens_per_second
    assert 1.8 * paper.tokens_per_second < hspark.tokens_per_second < oracle.tokens_per_second
    assert hspark.copies.error < 0.03
    assert dspark.copies.error is None


@pytest.mark.parametrize("idea", ["grafts", "cursor", "learning", "forecast"])
def test_an_idea_pays_on_edits(edits, idea):
    without = HSPARK._replace(ideas=HSPARK.ideas - {idea})
    ours, theirs = (totals_of(edits, 1, config) for config in (HSPARK, without))
    assert ours.tokens_per_second > 1.01 * theirs.tokens_per_second


def test_nothing_is_lost_where_there_is_nothing_to_copy():
    chats = [trace_of([1, 2], list(range(10, 210)), 0.75, seed) for seed in range(16)]
    ours, dspark = (totals_of(chats, 4, config) for config in (HSPARK, DSPARK))
    assert ours.tokens_per_second >= 0.995 * dspark.tokens_per_second


def test_the_expected_calibration_error_by_hand():
    chance, right = np.array([0.25, 0.25, 0.9, 1]), np.array([True, False, True, True])
    assert Reliability().add(chance, right).error == pytest.approx((0.5 + 0.1) / 4)
