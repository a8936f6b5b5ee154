"""Seeded, mixed traffic through a small KV pool. `make soak` runs it at full length."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import psutil
import pytest

from scenarios.pair import LONG, assert_long_chains, live_hybrid
from scenarios.pool import OVERBOOKED, SMALL_POOL, assert_every_slot_is_back, cut_off
from scenarios.traffic import is_greedy, request_for, torn_characters
from support.answers import ask, assert_same, generate
from support.copier import prompt_for
from support.live import DEAR_ROWS, EVEN, FEW_GRAPHS

pytestmark = pytest.mark.slow

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 200))
FIRST_SEED = int(os.environ.get("SOAK_SEED", 0)) * 10**6
WAVE = 50  # requests
CLIENTS = 30, 6  # by turns: enough to fill the pool, and few enough to leave room for long chains
WARM_UP = 1000  # requests; before that, first uses of a size or a feature still take memory
GROWTH_MB = 24  # what the allocators add by chance


def resident_mb(live):
    port = live.server.url.rpartition(":")[2]
    (root,) = (child for child in psutil.Process().children() if port in child.cmdline())
    return [own.memory_info().rss >> 20 for own in [root, *root.children(recursive=True)]]


def scene(seed):
    """The request, and whether it is aborted (True), hung up on (False) or left to end (None)."""
    if seed % 25 == 0:
        return generate(prompt_for("a~c 123 " * 4, seed), 300), seed % 2 == 0
    return request_for(seed), None


def play(live, request, abort):
    return ask(live, request) if abort is None else cut_off(live, request, 5, abort)


def in_waves(live, scenes):
    for first, clients in zip(range(0, len(scenes), WAVE), cycle(CLIENTS)):
        with ThreadPoolExecutor(clients) as pool:
            yield from pool.map(lambda own: play(live, *own), scenes[first : first + WAVE])


def compare(request, abort, got, wanted):
    """Returns what the request adds to the tally."""
    if abort is not None:
        assert got.exact["tokens"] == wanted.exact["tokens"][: len(got.exact["tokens"])]
    elif wanted is not None:
        assert_same(got, wanted)
    elif "finish" in got.exact:
        assert got.exact["finish"]["type"] in ("stop", "length")
    usage, lengths = got.exact["usage"], got.info.get("spec_correct_drafts_histogram", [])
    return {
        "tokens": usage.get("completion") or usage["completion_tokens"],
        "compared with plain decoding": wanted is not None,
        "aborted": abort is True and got.exact["finish"]["type"] == "abort",
        "hung up on": abort is False and got.exact["finish"] is None,
        f"/generate steps that emitted {LONG} or more": sum(lengths[LONG - 1 :]),
        "/generate retractions": got.info.get("num_retractions", 0),
    }


def run_half(plain, hybrid, seeds):
    scenes, tally = [scene(seed) for seed in seeds], Counter()
    with ThreadPoolExecutor(64) as theirs:
        answers = in_waves(hybrid, scenes)
        wanted = theirs.map(lambda own: ask(plain, own[0]) if is_greedy(own[0]) else None, scenes)
        for seed, own, *both in zip(seeds, scenes, answers, wanted, strict=True):
            try:
                tally.update(compare(*own, *both))
            except AssertionError as error:
                raise AssertionError(f"request {seed} differs: {own}") from error
    assert_every_slot_is_back(hybrid)
    return tally


@pytest.mark.parametrize(
    ("drafter", "flags", "graphs"),
    [
        ("eagle", "--page-size 16", False),
        ("eagle3", "", True),
        ("mtp", "--tp-size 2", False),
        ("multi_layer", "--disable-overlap-schedule", False),
        ("dflash", "--page-size 16", True),
    ],
)
def test_with_another_drafter(pair, copier, tmp_path, drafter, flags, graphs):
    flags = *SMALL_POOL, *flags.split(), *FEW_GRAPHS * graphs
    options = {"drafter": drafter, "graphs": graphs, **OVERBOOKED}
    with live_hybrid(tmp_path, copier, *flags, **options) as hybrid, hybrid.steps() as steps:
        tally = run_half(pair.plain, hybrid, range(FIRST_SEED, FIRST_SEED + REQUESTS // 4))
    assert_long_chains(steps)
    assert tally["compared with plain decoding"] > REQUESTS // 8


@pytest.mark.parametrize(
    ("drafter", "flags", "graphs", "block"),
    [("dspark", "--page-size 16", False, 8), ("eagle3", "", True, 4)],
)
def test_with_even_verification(pair, copier, tmp_path, drafter, flags, graphs, block):
    flags = *SMALL_POOL, *flags.split(), *FEW_GRAPHS * graphs, *EVEN
    options = {"drafter": drafter, "graphs": graphs, "curve": DEAR_ROWS, **OVERBOOKED}
    with live_hybrid(tmp_path, copier, *flags, **options) as hybrid, hybrid.steps() as steps:
        tally = run_half(pair.plain, hybrid, range(FIRST_SEED, FIRST_SEED + REQUESTS // 4))
    assert_long_chains(steps, 16)
    assert {step["width"] for step in steps} == {block, 16}
    assert tally["compared with plain decoding"] > REQUESTS // 8
    assert f"verified evenly at a width of {block} or 16" in (tmp_path / "server.log").read_text()


def test_mixed_traffic_gets_plain_decodings_answers(pair, copier, tmp_path):
    """The server is launched as users launch it, so each process must find its own patches."""
    with live_hybrid(tmp_path, copier, *SMALL_POOL, watched=False, **OVERBOOKED) as hybrid:
        torn = torn_characters()[0].having(stream=True)
        assert_same(ask(hybrid, torn), ask(pair.plain, torn))
        seeds, tally, memory = range(FIRST_SEED, FIRST_SEED + REQUESTS), Counter(), []
        for half in (seeds[: REQUESTS // 2], seeds[REQUESTS // 2 :]):
            tally.update(run_half(pair.plain, hybrid, half))
            memory.append(resident_mb(hybrid))
    print(f"\n{REQUESTS} requests: {dict(tally)}")
    print("resident MB by process, halfway and at the end: {}, {}".format(*memory))
    assert all(tally.values())
    if REQUESTS >= 2 * WARM_UP:
        assert sum(memory[1]) - sum(memory[0]) < GROWTH_MB
