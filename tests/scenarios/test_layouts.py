"""Ranks, replicas and graphs, each under mixed traffic."""

from collections import defaultdict

import pytest

from scenarios.traffic import greedy_requests
from support.answers import ask, generate
from support.copier import prompt_for

pytestmark = pytest.mark.slow
SIZES = 1, 2, 4


def by_process(steps):
    own = defaultdict(list)
    for step in steps:
        own[step["process"]].append((step["rids"], step["rows"], step["gained"]))
    return list(own.values())


def test_two_ranks_agree_though_one_is_slow(launch):
    """The cost curve is timed, so each rank has times of its own that could part them."""
    pair = launch("--tp-size", 2, curve=None)
    slow = "torch.distributed.get_rank() and __import__('time').sleep(0.03)"
    (pair.hybrid.folder / "plant").write_text(slow)
    _, steps = pair.same(*greedy_requests(24))
    first, second = by_process(steps)
    assert all(one == other for one, other in zip(first, second, strict=False))
    assert abs(len(first) - len(second)) <= 1  # the last, overlapped step may be under way
    sampled = generate(prompt_for("a~c 123 " * 5), 200, temperature=1, ignore_eos=True)
    assert len(ask(pair.hybrid, sampled).exact["tokens"]) == 200


def test_two_replicas_share_the_traffic(launch):
    _, steps = launch("--dp-size", 2).same(*greedy_requests(24))
    first, second = by_process(steps)
    assert min(max(max(gained) for *_, gained in own) for own in (first, second)) > 24


def test_pages_without_overlap(launch):
    launch("--page-size", 16, "--disable-overlap-schedule").same(*greedy_requests(48))
