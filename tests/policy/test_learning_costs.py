"""Measuring, refining and caching a curve, on made-up machines whose true costs are known."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from sglang_hspark.cost.cache import FOLDER_VARIABLE, CurveCache
from sglang_hspark.cost.curve import ANY_CURVE, CostCurve, Load
from sglang_hspark.cost.learner import WINDOW, Learner
from sglang_hspark.cost.measure import Limits, measure_curve
from sglang_hspark.cost.terms import stacked
from sglang_hspark.policy.tiers import tiers_up_to
from support.traces import CPU, H100, MOE, edit, replayed

GPU = replace(H100, per_row_context_token_ms=3e-6, draft_requests=[1, 64], draft_ms=[1, 3])
ROOMY = Limits(tiers_up_to(8192, 8), width=256, requests=48, context=8192, drafter=True)


def timer(truth, stall_at=None):
    calls = iter(range(10**6))
    return lambda load: float(truth.step_ms(*load)) + 1000 * (next(calls) == stall_at)


def loads(rng, count, requests=(1, 4, 32)):
    sizes = rng.choice(requests, count).tolist()
    return [
        Load(n * int(2 ** rng.uniform(3, 7)), n, n * 1500, bool(rng.random() < 0.7)) for n in sizes
    ]


def errors(curve, truth, some):
    return abs(curve.step_ms(*stacked(some)) / truth.step_ms(*stacked(some)) - 1)


@pytest.mark.parametrize(("truth", "step"), [(CPU, 1), (GPU, 8), (MOE, 8)])
def test_measuring_finds_the_cost_of_steps_that_it_did_not_time(truth, step):
    limits = ROOMY._replace(tiers=tiers_up_to(8192, step), drafter=bool(truth.draft_ms))
    curve = measure_curve(timer(truth), limits, truth.experts and replace(truth.experts, ms=0))
    assert errors(curve, truth, loads(np.random.default_rng(0), 200)).max() < 0.03
    assert curve.drafter_ms(8, 4000) == pytest.approx(truth.drafter_ms(8, 4000), rel=0.05)
    assert curve.tier_tokens == step
    if truth.experts:
        assert curve.experts.ms == pytest.approx(truth.experts.ms, rel=0.05)


def test_a_stall_at_any_time_of_start_up_changes_nothing():
    calm = measure_curve(timer(GPU), ROOMY)
    assert all(measure_curve(timer(GPU, at), ROOMY) == calm for at in range(90))


@pytest.mark.parametrize("step", [1, 8])
@pytest.mark.parametrize(("width", "most"), [(3, 1), (8, 1), (8, 2), (128, 1), (256, 48)])
def test_measuring_times_only_steps_that_can_occur(width, most, step):
    tiers = tiers_up_to(min(width * most, 8192), step)

    def time_step(load):
        assert load.requests <= min(most, load.tier)
        assert load.tier in tiers
        assert load.tier <= load.requests * width
        assert load.context <= load.requests * 100
        assert not load.drafts
        return 10 + load.tier

    curve = measure_curve(time_step, Limits(tiers, width, most, context=100, drafter=False))
    assert curve.step_ms(tiers, 1, 0) == pytest.approx(10 + tiers, rel=0.01)


def served(learner, time_step, windows, seed=0, **options):
    rng = np.random.default_rng(seed)
    for _ in range(windows):
        learner.refine([(load, time_step(load)) for load in loads(rng, WINDOW, **options)])
    return learner.curve


@pytest.mark.parametrize(
    "truth",
    [
        replace(GPU, base_ms=9),
        replace(GPU, verify_ms=[0, 6, 1500]),
        replace(GPU, verify_ms=[0, 0.5, 120]),
        replace(GPU, draft_ms=[4, 9]),
    ],
)
def test_serving_corrects_a_wrong_curve_through_noise(truth):
    rng, start = np.random.default_rng(1), measure_curve(timer(GPU), ROOMY)
    curve = served(Learner(start), lambda load: timer(truth)(load) * rng.lognormal(0, 0.05), 40)
    others = loads(rng, 200)
    assert np.median(errors(start, truth, others)) > 0.1
    assert np.median(errors(curve, truth, others)) < 0.03


def test_rows_are_free_while_the_device_waits_for_the_host():
    start = measure_curve(timer(GPU), ROOMY)
    learner = Learner(start, ROOMY.context)
    curve = served(learner, lambda load: max(timer(GPU)(load), 9), 60, requests=[1])
    before, after = (np.diff(one.step_ms(np.array([8, 128]), 1, 1500)) for one in (start, curve))
    assert after < before / 10


def test_a_machine_that_slows_down_is_followed_at_once_and_keeps_its_shape():
    learner, others = Learner(GPU), loads(np.random.default_rng(1), 50)
    for pace in (3, 1, 0.5, 2):
        curve = served(learner, lambda load, pace=pace: pace * timer(GPU)(load), 1)
        wanted = pace * GPU.step_ms(*stacked(others))
        assert curve.step_ms(*stacked(others)) == pytest.approx(wanted, rel=1e-3)


def test_a_rare_kind_of_step_that_is_always_slow_is_no_stall():
    truth, learner = replace(CPU, verify_ms=[0, 4, 1000]), Learner(CPU)
    window = [Load(2, 1, 500)] * (WINDOW - 1) + [Load(200, 1, 500)]
    for _ in range(100):
        curve = learner.refine([(load, timer(truth)(load)) for load in window])
    assert errors(CPU, truth, window[-1:]) > 0.6
    assert errors(curve, truth, window[-1:]) < 0.1


@pytest.mark.parametrize("truth", [CPU, GPU])
def test_a_stall_of_a_second_while_serving_changes_no_budget(truth):
    def budgets(stall_at):
        curve = served(Learner(truth), timer(truth, stall_at), 3, requests=[1, 2])
        return [step.plan.load for step in replayed([edit(0), edit(1)], 2, curve=curve)]

    assert budgets(None) == budgets(5) == budgets(47)


@pytest.mark.parametrize("start", [CPU, MOE, ANY_CURVE])
def test_no_timings_make_a_curve_that_would_not_load(start):
    rng, learner = np.random.default_rng(0), Learner(start)
    for _ in range(300):
        spread, size = rng.choice([0, 1, 8]), rng.choice([1e-9, 1, 1e4])
        window = loads(rng, rng.choice([1, WINDOW]), requests=(1, 200)) * WINDOW
        curve = learner.refine(
            [(load, size * rng.lognormal(0, spread)) for load in window[:WINDOW]]
        )
        assert msgspec.json.decode(msgspec.json.encode(curve), type=CostCurve) == curve


def test_a_long_spell_of_light_steps_leaves_the_cost_of_heavy_ones():
    rng, learner = np.random.default_rng(0), Learner(measure_curve(timer(GPU), ROOMY))
    for _ in range(2000):
        light = [
            Load(int(rng.choice([8, 16])), 1, int(rng.integers(300, 330))) for _ in range(WINDOW)
        ]
        curve = learner.refine([(load, timer(GPU)(load) * rng.lognormal(0, 0.1)) for load in light])
    assert np.median(errors(curve, GPU, loads(rng, 200))) < 0.1


SETUP = {"model": "a", "hardware": "b"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "not" / "there"))
    return CurveCache(SETUP)


def test_a_cached_curve_is_a_curve_file_for_its_own_setup_alone(cache):
    assert cache.load() is None
    assert cache.save(MOE)
    assert cache.load() == CostCurve.load(cache.path) == replace(MOE, version=3, measured_on=SETUP)
    assert CurveCache(SETUP | {"model": "c"}).load() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "\0\udcff",
        lambda text: "[" * 10**5,
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: json.dumps(json.loads(text) | {"measured_on": {"model": "other"}}),
        lambda text: json.dumps(json.loads(text) | {"base_ms": float("nan")}),
    ],
)
def test_a_damaged_or_foreign_cache_is_not_used_and_is_replaced(cache, damage, caplog):
    cache.save(GPU)
    cache.path.write_text(damage(cache.path.read_text()), errors="surrogateescape")
    assert cache.load() is None
    assert str(cache.path) in caplog.text
    cache.save(GPU)
    assert cache.load().base_ms == GPU.base_ms


def test_a_cache_that_cannot_be_written_is_one_warning(cache, caplog):
    cache.path.parents[1].write_text("a file where the folder should be")
    assert not cache.save(GPU)
    assert not cache.save(GPU)
    assert caplog.text.count("cannot cache") == 1
    assert cache.load() is None


def test_the_last_of_a_burst_of_curves_is_the_one_that_is_kept(cache, monkeypatch):
    timers = []
    monkeypatch.setattr(
        "sglang_hspark.cost.cache.Timer", lambda _, save: timers.append(save) or Mock()
    )
    for burst in (GPU, CPU), (CPU, MOE):
        for curve in burst:
            cache.save_soon(curve)
        timers.pop()()
        assert not timers
        assert cache.load().base_ms == burst[-1].base_ms


def test_a_reader_never_meets_half_a_file(cache):
    def write_and_read(at):
        cache.save([GPU, MOE][at % 2])
        return cache.load().base_ms

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(200))) == {GPU.base_ms, MOE.base_ms}
    assert os.listdir(cache.path.parent) == [cache.path.name]
