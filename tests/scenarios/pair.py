"""A HYBRID_SPARK server beside one without speculation, both on the copier."""

import os
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from support.answers import ask, assert_same
from support.live import CHEAP_ROWS, Live, live_tiny, together

# Chains run as far as they can, whatever the policy has learned from earlier tests.
FREE_ROWS = {"base_ms": 10, "verify_tokens": [0, 256], "verify_ms": [0, 0.01]}
LONG = 24  # tokens emitted in one step; DSpark alone gives 8 at the most
FLAGS = (
    *("--reasoning-parser", "qwen3", "--tool-call-parser", "qwen25"),
    *("--served-model-name", "default"),
)
DRAFTER = os.environ.get("DRAFTER", "dspark")  # or one of support.drafters.BUILDERS
RIDS = map("scenario-{}-".format, count())


def live_hybrid(folder, model, *flags, curve=CHEAP_ROWS, **options):
    options = {"drafter": DRAFTER, "WATCH_READS": "0"} | options
    return live_tiny(folder, model, *FLAGS, *flags, curve=curve, **options)


class Pair(NamedTuple):
    plain: Live
    hybrid: Live

    def same(self, *requests):
        """Sends the requests at once. Returns our answers, and the steps that gave them."""
        with self.hybrid.steps() as steps:
            wanted, answers = together(lambda live: ask_all(live, requests), self)
        for got, own in zip(answers, wanted, strict=True):
            assert_same(got, own)
        assert_long_chains(steps)
        return answers, steps

    def same_across(self, first, last, *requests):
        """As `same`, where one long chain must have held each output's tokens `first` to `last`."""
        named = [request.having(rid=next(RIDS)) for request in requests]
        answers, steps = self.same(*named)
        for request in named:
            chains = spans(steps, request.body["rid"])
            assert any(a <= first and last < b and b - a >= LONG for a, b in chains), chains
        return answers


def ask_all(live, requests):
    return together(lambda request: ask(live, request), requests)


def assert_long_chains(steps, long=LONG):
    """Also, that no step wrote outside a request's own KV slots."""
    assert max(max(step["accept_lengths"]) for step in steps) >= long
    for step in steps:
        for reach, held in zip(step["reach"], step["held"], strict=True):
            assert reach <= held <= step["row"]


def spans(steps, rid):
    """The range of output positions that each step gave the request. Its prefill gave the first."""
    lengths = [
        step["accept_lengths"][step["rids"].index(rid)] for step in steps if rid in step["rids"]
    ]
    return list(pairwise(accumulate(lengths, initial=1)))
