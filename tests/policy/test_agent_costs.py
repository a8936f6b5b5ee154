"""What agents' steps and prefills cost: long and mixed contexts, with prefills between the steps.
The device is simulated, and its true costs are written out here, apart from the curve's code."""

from typing import NamedTuple

import msgspec
import numpy as np
import pytest

from sglang_hspark.cost.curve import ANY_CURVE, CostCurve, Load, Window
from sglang_hspark.cost.learner import WINDOW
from sglang_hspark.cost.measure import LONG, Limits, measure_curve
from sglang_hspark.cost.prefill import PrefillLearner, with_first_guess
from sglang_hspark.cost.refiner import Refiner
from sglang_hspark.cost.stopwatch import MOST_PREFILLS, Lap, Stopwatch
from sglang_hspark.policy.relay import LAG
from sglang_hspark.policy.tiers import tiers_up_to
from support.traces import CPU

LIMITS = Limits(tiers_up_to(8192, 8), width=256, requests=48, context=131_000, drafter=True)
WAIT_MS = 1.5  # for the host, after a prefill


class Card(NamedTuple):
    """Like Qwen3-4B on an H100. A share of its layers may have a sliding window."""

    reading: float = 5.5e-5
    attending: float = 1.2e-6
    sliding: float = 0.0
    window: int = 4096

    def attention_ms(self, contexts, rows):
        seen = (1 - self.sliding) * contexts + self.sliding * np.minimum(contexts, self.window)
        return self.reading * seen.sum() + self.attending * rows @ seen

    def step_ms(self, tier, contexts, rows, drafts):
        drafter = 1 + 0.02 * len(rows) + 8e-6 * contexts.sum()
        dense = 4.4 + 0.025 * len(rows) + 0.012 * tier
        return dense + self.attention_ms(contexts, rows) + drafts * drafter

    def prefill_ms(self, cached, new):
        return (
            12
            + 0.016 * new
            + 0.8 * self.attention_ms(np.array([cached + new / 2]), np.array([new]))
        )

    def measured(self, limits=LIMITS, timed=None):
        def time_step(load):
            even = np.ones(load.requests) / load.requests
            if timed is not None:
                timed.append(load)
            return self.step_ms(load.tier, even * load.context, even * load.tier, load.drafts)

        window = Window(tokens=self.window) if self.sliding else None
        return with_first_guess(measure_curve(time_step, limits, window=window))


def mixed_step(rng, contexts):
    """Its tier, contexts, rows and whether it drafts. Now and then a request copies."""
    rows = np.where(rng.random(len(contexts)) < 0.15, rng.integers(16, 200), rng.integers(1, 9))
    return -(-int(rows.sum()) // 8) * 8, contexts.copy(), rows, bool(rng.random() < 0.9)


def agents_contexts(rng, count):
    return np.where(rng.random(count) < 0.3, 500, rng.integers(20_000, 100_000, count))


def step_errors(curve, card, after_prefill=False):
    rng, errors = np.random.default_rng(7), []
    for size in (1, 4, 8) * 60:
        tier, contexts, rows, drafts = step = mixed_step(rng, agents_contexts(rng, size))
        load = curve.load_of(contexts, rows, tier=tier, drafts=drafts, after_prefill=after_prefill)
        true_ms = card.step_ms(*step) + after_prefill * WAIT_MS
        errors.append(curve.charged_ms(load, rows) / true_ms - 1)
    return np.abs(errors)


CARDS = {"full": Card(), "hybrid": Card(sliding=5 / 6, window=1024), "sliding": Card(sliding=1)}


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_start_up_finds_what_long_and_mixed_contexts_cost(card):
    curve = card.measured(timed=(timed := []))
    longest = {(load.tier, load.drafts) for load in timed if load.context == 100_000}
    assert longest == {(8, False), (8, True), (64, False), (64, True)}
    assert step_errors(curve, card).max() < 0.01


def test_start_up_stays_within_the_models_context_and_the_kv_pool():
    Card().measured(LIMITS._replace(context=40_000, kv_tokens=72_000), timed := [])
    assert max(load.context // load.requests for load in timed) == 40_000
    assert max(load.context for load in timed) == 72_000


def test_a_slow_machine_stops_before_the_contexts_that_would_hold_up_its_start():
    timed = []

    def time_step(load):
        timed.append((load.context // load.requests, float(CPU.step_ms(*load))))
        return timed[-1][1]

    measure_curve(time_step, LIMITS._replace(tiers=tiers_up_to(8192, 1)))
    longer = [ms for context, ms in timed if context > LONG]
    assert 0 < sum(longer) < 0.3 * sum(ms for _, ms in timed)
    assert max(context for context, _ in timed) < 100_000


class Device:
    """A stream whose events know after how many launched steps they were recorded."""

    def __init__(self):
        self.ms, self.steps = 0.0, 0

    def event(self):
        return Event(self)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.ms, self.step = self.device.ms, self.device.steps

    def synchronize(self):
        assert self.step <= self.device.steps - LAG, "the host waited for a step in flight"

    def elapsed_time(self, end):
        end.synchronize()
        return end.ms - self.ms


def learned(card, curve, steps, prefills=1.0, stalls=(), contexts_of=agents_contexts):
    """After serving four requests at a time. The share `prefills` of the steps follow a prefill,
    and some of those follow an idle spell."""
    rng, device, loads = np.random.default_rng(0), Device(), []
    stopwatch, refiner = Stopwatch(device.event, LAG), Refiner(curve, LIMITS.context)
    contexts = contexts_of(rng, 4)
    for at in range(steps):
        if prefilled := rng.random() < prefills or at == 0:
            if at % 7 == 0:
                device.ms += 60_000
                stopwatch.restart()
            cached, new = contexts_of(rng, 1)[0], int(2 ** rng.uniform(4, 12))
            contexts[rng.integers(4)] = cached + new
            device.ms += card.prefill_ms(cached, new) * rng.lognormal(0, 0.05) + 9000 * (
                at in stalls
            )
            stopwatch.end_prefill(curve.prefill_of([cached], [new]))
        tier, _, rows, drafts = step = mixed_step(rng, contexts)
        loads.append(curve.load_of(contexts, rows, tier=tier, drafts=drafts))
        device.ms += (card.step_ms(*step) + prefilled * WAIT_MS) * rng.lognormal(0, 0.03)
        device.steps += 1
        if lap := stopwatch.end_step():
            curve = refiner.add(lap, loads[-1 - LAG]) or curve
    return curve


@pytest.mark.parametrize(
    ("believed", "true"),
    [
        (Card(), Card(reading=1.2e-4)),
        (Card(), Card(attending=4e-6)),
        (Card(), Card(reading=2e-5, attending=3e-7)),
        (Card(reading=0, attending=0), Card()),
        (Card(sliding=1), Card(sliding=0.5)),
    ],
)
@pytest.mark.parametrize("prefills", [1, 0.3])
def test_a_server_that_prefills_between_its_steps_learns_their_cost(believed, true, prefills):
    start = believed.measured()
    curve = learned(true, start, 1000, prefills)
    before, after = (np.median(step_errors(each, true, prefills == 1)) for each in (start, curve))
    assert before > 0.1
    assert after < 0.05


def test_the_wait_after_a_prefill_is_not_taken_for_a_steps_own_cost():
    curve = learned(Card(), Card().measured(), 1000, prefills=0.5)
    assert curve.after_prefill_ms == pytest.approx(WAIT_MS, rel=0.15)
    assert np.median(step_errors(curve, Card())) < 0.02


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("stalls", [(), (0, 1, 30)])
def test_a_few_dozen_prefills_show_what_others_cost(card, stalls):
    def errors(curve):
        passes = (0, 30), (0, 8000), (20_000, 100), (90_000, 50), (50_000, 3000)
        guesses = [curve.prefill_ms(curve.prefill_of([cached], [new])) for cached, new in passes]
        return abs(np.array(guesses) / [card.prefill_ms(*each) for each in passes] - 1)

    start = card.measured()
    assert errors(start).max() > 0.5
    assert errors(learned(card, start, 50, stalls=stalls)).max() < 0.1


def test_short_traffic_leaves_the_cost_of_long_contexts_as_it_was_measured():
    def short(rng, count):
        return rng.integers(100, 400, count)

    curve = learned(Card(), Card().measured(), 3000, prefills=0, contexts_of=short)
    assert np.median(step_errors(curve, Card())) < 0.05


def test_curves_come_at_the_same_steps_whichever_of_them_had_a_time():
    def meetings(untimed):
        refiner, load = Refiner(CPU, LONG), Load(8, 1, 500)
        laps = (Lap(None if at in untimed else 30, []) for at in range(3 * WINDOW))
        return [at for at, lap in enumerate(laps, start=1) if refiner.add(lap, load)]

    assert meetings(()) == meetings(range(3, 40)) == [WINDOW, 2 * WINDOW, 3 * WINDOW]


def test_each_moment_of_a_busy_server_belongs_to_one_pass():
    device, laps = Device(), []
    stopwatch = Stopwatch(device.event, LAG)

    def prefill(ms):
        device.ms += ms
        stopwatch.end_prefill(f"chunk of {ms}")

    def step(ms):
        device.ms, device.steps = device.ms + ms, device.steps + 1
        laps.append(stopwatch.end_step())

    prefill(99)  # nothing marks its start
    step(5)
    prefill(20)
    prefill(30)
    step(6)
    device.ms += 60_000  # idle
    stopwatch.restart()
    prefill(40)
    step(7)
    stopwatch.interrupt()
    step(8)
    for _ in range(1000):
        prefill(1)
    for ms in (9, 10, 11):
        step(ms)
    assert laps == [
        *[None] * LAG,
        (5, []),
        (6, [("chunk of 20", 20), ("chunk of 30", 30)]),
        (7, [("chunk of 40", 40)]),
        (None, []),
        (9, [("chunk of 1", 1)] * MOST_PREFILLS),
    ]


def test_no_prefill_times_make_a_curve_that_would_not_load():
    rng, curve = np.random.default_rng(0), with_first_guess(ANY_CURVE)
    learner = PrefillLearner(curve)
    for _ in range(300):
        cached, new = rng.integers(0, 10**6), rng.choice([1, 8192])
        learner.add([(curve.prefill_of([cached], [new]), rng.choice([0, 1, 1e9]))])
        curve = learner.refine(curve)
        assert msgspec.json.decode(msgspec.json.encode(curve), type=CostCurve) == curve
