"""When DSpark drafts, how long a step may take, and what an MoE's curve changes: in replay."""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from sglang_hspark.cost.curve import CostCurve, Window
from sglang_hspark.cost.routing import typical_experts
from sglang_hspark.policy.config import DSPARK, HSPARK, PAPER
from sglang_hspark.policy.policy import Policy
from sglang_hspark.replay.files import read_traces
from sglang_hspark.replay.replay import Totals, mixed, shape_for, steps
from support.traces import CPU, H100, MOE, SHIPPED_TRACES, edit, replayed, totals_of, trace_of

ALWAYS = HSPARK._replace(ideas=HSPARK.ideas - {"skipping"})
ATTENDING = replace(H100, version=3, per_row_context_token_ms=1e-4, prefill_token_ms=0)


def chats(skill, count=4, tokens=150):
    """With nothing to copy."""
    return [trace_of([1, 2], list(range(10, 10 + tokens)), skill, seed) for seed in range(count)]


def served(traces, batch, believed, charged, drafter=True):
    shape, totals = shape_for(traces, batch, 255)._replace(drafter=drafter), Totals()
    for step in steps(Policy(shape, believed, torch.device("cpu")), traces, charged):
        totals.add(step)
    return totals


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "skill"), [(1, 0.1), (1, 0.3), (1, 0.7), (8, 0.3), (8, 0.9)])
def test_it_is_about_as_fast_as_the_better_of_always_drafting_and_never(batch, skill):
    traces = chats(skill, count=batch + 2)
    ours, always = (totals_of(traces, batch, config, CPU) for config in (HSPARK, ALWAYS))
    never = served(traces, batch, CPU, CPU, drafter=False)
    assert ours.tokens_per_second > 0.96 * max(always.tokens_per_second, never.tokens_per_second)


def test_a_step_that_does_not_draft_runs_a_row_a_request_and_is_not_charged_for_the_drafter():
    later = replayed(chats(0.1, count=5), 5, curve=CPU)[40:]
    skipped = [step for step in later if not step.plan.drafts]
    assert 0.8 * len(later) < len(skipped) < len(later)
    for step in skipped:
        assert step.plan.tier == len(step.plan.pool_indices)
        assert step.ms == pytest.approx(CPU.step_ms(*step.plan.load), rel=0.01)


def test_a_poor_start_does_not_end_drafting():
    served = replayed(chats(0.1, 1, tokens=9) + chats(0.6, 2), curve=CPU)
    assert np.mean([step.plan.drafts for step in served]) > 0.9


@pytest.mark.parametrize("skill", [0, 0.5], ids=["skipped drafts", "drafts"])
def test_a_copy_is_found_after_much_new_text(skill):
    text = list(range(500, 800))
    served = replayed([trace_of(text, list(range(10, 210)) + text, skill)], 1, curve=CPU)
    assert max(int(step.acceptance.length) for step in served) > 50


def test_probes_find_that_the_drafter_pays_again():
    drafts = [step.plan.drafts for step in replayed(chats(0.1, 2) + chats(0.9, 12), curve=CPU)]
    assert np.mean(drafts[50:250]) < 0.2
    assert np.mean(drafts[-100:]) == 1


@pytest.mark.slow
def test_a_spell_of_edits_does_not_spoil_the_chats_after_it():
    *edits, tides, bread = read_traces(SHIPPED_TRACES)
    curve = replace(CPU, version=2, prefill_token_ms=0)

    def speed_after(before):
        policy = Policy(shape_for(edits, 1, 255), curve, torch.device("cpu"))
        list(steps(policy, before))
        return sum(step.ms for step in steps(policy, [tides, bread] * 2)) ** -1

    assert speed_after(edits) > 0.95 * speed_after([])


@pytest.mark.parametrize(("config", "curve"), [(PAPER, CPU), (DSPARK, CPU), (HSPARK, H100)])
def test_baselines_and_curves_with_no_drafter_cost_always_draft(config, curve):
    assert all(step.plan.drafts for step in replayed(chats(0.05, 1), 1, config, curve))


def test_a_bound_holds_for_every_step_and_can_rule_out_the_drafter():
    traces = [edit(seed) for seed in range(2)]
    free, bound, tight = (
        replayed(traces, 2, HSPARK._replace(max_step_ms=ms), CPU) for ms in (math.inf, 60, 1)
    )
    assert max(step.ms for step in free) > 80
    assert 50 < max(CPU.step_ms(*step.plan.load) for step in bound) <= 60
    assert all(
        step.plan.tier == len(step.plan.pool_indices) and not step.plan.drafts for step in tight
    )


def test_by_default_a_copy_is_cut_only_for_the_sake_of_a_request_that_writes_new_text():
    text = [token * 7 % 2999 for token in range(900)]
    copy, unbound = trace_of(text, text), HSPARK._replace(max_step_ms=math.inf)

    def gaps(traces, config):
        return [step.ms for step in replayed(traces, 2, config, CPU)]

    assert gaps([copy] * 2, HSPARK) == gaps([copy] * 2, unbound)
    mix = [*chats(0.5, count=1), *[copy] * 4]
    assert max(gaps(mix, HSPARK)[12:40]) < 130 < 220 < max(gaps(mix, unbound)[12:40])


def test_the_default_bound_follows_the_drafters_block():
    text = [token * 7 % 2999 for token in range(900)]

    def widest(gamma):
        mix = [trace_of([1, 2], list(range(10, 200)), 0.3, gamma=gamma)]
        mix += [trace_of(text, text, gamma=gamma)] * 4
        return max(step.plan.tier for step in replayed(mix, 2, curve=CPU)[20:40])

    assert widest(3) + 10 < widest(7) < widest(15) - 10


def test_a_request_with_a_long_context_gets_fewer_rows_than_its_twin():
    (chat,) = chats(0.6, count=1)
    served = replayed([chat, replace(chat, prompt_ids=[9999] * 20_000)], 2, curve=ATTENDING)
    short, long = np.mean([step.proposal.grants.granted.tolist() for step in served[:30]], axis=0)
    assert short > 2 * long > 0


def test_a_bound_counts_the_context_of_the_request_that_gets_the_rows():
    text = [token * 7 % 2999 for token in range(900)]
    traces = [trace_of([9999] * 5000 + text, text), *chats(0.1, count=3, tokens=60)]
    served = replayed(traces, 4, HSPARK._replace(max_step_ms=30), ATTENDING)[6:20]
    assert 25 < max(step.ms for step in served) < 1.2 * 30


def test_the_policy_tells_how_the_step_two_back_ran():
    traces = [edit(seed, lines=6 + 9 * (seed % 3)) for seed in range(5)]
    curve = replace(
        CPU, version=3, prefill_token_ms=0, window=Window(tokens=99, per_row_token_ms=1e-3)
    )
    policy = Policy(shape_for(traces, 2, 255), curve, torch.device("cpu"))
    served = [(step, policy.finished) for step in steps(policy, traces)]
    checked = [
        (step.ms, float(curve.step_ms(*told)))
        for (step, _), (later, told) in zip(served, served[2:], strict=False)
        if step.places == later.places
    ]
    assert len(checked) > 20
    assert all(ms == pytest.approx(told) for ms, told in checked)


def test_each_kind_in_a_mix_has_its_own_waits():
    text = [token * 7 % 2999 for token in range(900)]
    queue = mixed([chats(0.5, count=3, tokens=20), [trace_of(text, text)]])
    assert [len(trace.prompt_ids) for trace in queue] == [2, 900] * 3
    totals = totals_of(queue, 1, curve=replace(CPU, prefill_token_ms=0))
    assert totals.p99_gap_ms(0, 2) < 45 < 300 < totals.p99_gap_ms(1, 2)


def test_knowing_the_experts_pays_on_edits():
    edits = [edit(seed) for seed in range(12)]
    aware, blind = (served(edits, 1, curve, MOE) for curve in (MOE, MOE.in_rows_alone(8)))
    assert aware.tokens_per_second > blind.tokens_per_second


def test_copies_are_verified_where_a_steps_first_rows_are_far_its_dearest():
    """Like Granite's MoE on a CPU, where the second row costs ten times the hundredth."""
    experts = replace(typical_experts(32, 8), ms=6)
    curve = CostCurve(
        version=2,
        base_ms=32,
        verify_tokens=[0, 100],
        verify_ms=[0, 280],
        experts=experts,
        tier_tokens=1,
    )
    totals = served(read_traces(SHIPPED_TRACES)[:4], 1, curve, curve, drafter=False)
    assert totals.tokens_per_second > 2 * 1e3 / curve.step_ms(1, 1, 0)
