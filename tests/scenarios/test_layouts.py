"""Ranks, replicas and graphs, each under mixed traffic."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise

import pytest

from scenarios.traffic import greedy_requests
from support.answers import ask, assert_same, from_generate, generate
from support.copier import prompt_for
from support.live import GRAPHS_A_STEP

pytestmark = pytest.mark.slow
SIZES = 1, 2, 4


def by_process(steps):
    own = defaultdict(list)
    for step in steps:
        own[step["process"]].append((step["rids"], step["rows"], step["accept_lengths"]))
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
    assert (
        min(max(max(accept_lengths) for *_, accept_lengths in own) for own in (first, second)) > 24
    )


def test_a_batch_grows_and_shrinks_across_graph_sizes(launch):
    pair = launch("--max-running-requests", 4, "--cuda-graph-bs-decode", *SIZES, graphs=True)
    _, steps = pair.same(generate(prompt_for(""), 760))
    steps += pair.same(*greedy_requests(32))[1]
    # These end one by one, and the last has a step with room for no draft.
    requests = [generate(prompt_for("", tokens), tokens) for tokens in (2, 20, 300, 700)]
    batch = {field: [r.body[field] for r in requests] for field in ("text", "sampling_params")}
    with pair.hybrid.steps() as more:
        replies = pair.hybrid.server.post("/generate", **batch).json()
    for reply, request in zip(replies, requests, strict=True):
        assert_same(from_generate(reply), ask(pair.plain, request))

    steps += more
    sizes = [len(step["rows"]) for step in steps]
    graphs = [bisect_left(SIZES, size) for size in sizes]
    assert set(graphs) == {0, 1, 2}
    changes = [after - before for before, after in pairwise(graphs)]
    assert min(changes) < 0 < max(changes)
    assert {1, 256} <= {rows for step in steps for rows in step["rows"]}
    assert max(step["graphs"] for step in steps) == GRAPHS_A_STEP
    assert min(step["graphs"] for step in steps) > 0


def test_pages_without_overlap(launch):
    launch("--page-size", 16, "--disable-overlap-schedule").same(*greedy_requests(48))
