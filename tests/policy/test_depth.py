"""How many passes a drafter gets that takes one a token: in replay."""

from collections import Counter

import pytest
from msgspec.structs import replace

from sglang_hspark.policy.config import HSPARK
from support.traces import H100, edit, replayed, totals_of, trace_of

ALWAYS = HSPARK._replace(ideas=HSPARK.ideas - {"skipping"})
PASSES = 6
# Each pass takes a sixth of the target's, and the first of 7 tokens takes none.
SERIAL = replace(
    H100,
    base_ms=6,
    draft_requests=[1, 8],
    draft_ms=[6, 6],
    draft_passes=PASSES,
    free_draft_tokens=1,
)


def chats(skill, count=3):
    return [trace_of([1, 2], list(range(10, 210)), skill, seed) for seed in range(count)]


def passes_in(steps):
    return [round(step.plan.drafts * PASSES) for step in steps]


def usual(steps):
    return Counter(passes_in(steps)).most_common(1)[0][0]


def test_a_better_drafter_gets_more_passes():
    poor, fair, good = (usual(replayed(chats(skill), curve=SERIAL)) for skill in (0.2, 0.7, 0.97))
    assert poor == 0 < fair < good == PASSES


def test_a_step_is_charged_for_its_own_passes_and_has_only_their_tokens():
    steps = replayed(chats(0.7), curve=SERIAL)
    assert len(set(passes_in(steps))) > 1
    for step, passes in zip(steps, passes_in(steps), strict=True):
        assert int(step.proposal.grants.granted) <= 1 + passes
        undrafted = SERIAL.step_ms(*step.plan.load._replace(drafts=0))
        assert step.ms == pytest.approx(undrafted + passes, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("skill", [0.2, 0.5, 0.8])
def test_it_is_about_as_fast_as_the_best_fixed_depth(skill):
    def fixed(passes):
        curve = replace(SERIAL, draft_ms=[passes, passes], draft_passes=max(passes, 1))
        traces = [trace_of([1, 2], own.output_ids, skill, gamma=1 + passes) for own in chats(skill)]
        return totals_of(traces, 1, ALWAYS, curve).tokens_per_second

    traces = [trace_of([1, 2], own.output_ids, skill) for own in chats(skill)]
    best = max(map(fixed, (0, 1, 3, PASSES)))
    assert totals_of(traces, curve=SERIAL).tokens_per_second > 0.95 * best


def test_probes_find_that_deeper_tokens_pay_again():
    steps = replayed(chats(0.2, 2) + chats(0.97, 12), curve=SERIAL)
    assert (usual(steps[50:250]), usual(steps[-50:])) == (0, PASSES)


def test_copies_are_as_long_without_the_passes():
    traces = [edit(seed, skill=0.2) for seed in range(3)]
    ours, always = (totals_of(traces, 1, config, SERIAL) for config in (HSPARK, ALWAYS))
    assert ours.tokens_per_second > 1.3 * always.tokens_per_second
