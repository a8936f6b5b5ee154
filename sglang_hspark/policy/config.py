"""The policies by name. Each is a config of the one Policy."""

import math
from typing import NamedTuple

LONGEST_CHAIN = 255
BLOCK_ROWS = 8  # the anchor and a usual block. A shortage of KV slots narrows no request further

# What ours adds to the paper's, beside longer chains and matches. docs/method.md explains each.
IDEAS = (
    *("grafts", "cursor", "disagreement", "respelling", "learning"),
    *("savings", "forecast", "skipping", "experts"),
)


class LookupConfig(NamedTuple):
    shortest_match: int
    longest_match: int
    prior: str  # which of the calibration's fits prices a copy


class PolicyConfig(NamedTuple):
    chain: int  # the longest chain, unless the user gives another
    lookup: LookupConfig | None  # None leaves the drafter alone
    ideas: frozenset[str] = frozenset()
    drafts_greedily: bool = False  # for sampled requests too
    max_step_ms: float | None = math.inf  # None for a bound that follows from the curve


HSPARK = PolicyConfig(
    LONGEST_CHAIN, LookupConfig(2, 256, "hspark"), frozenset(IDEAS), max_step_ms=None
)
PAPER = PolicyConfig(15, LookupConfig(5, 15, "paper"), drafts_greedily=True)
DSPARK = PolicyConfig(15, lookup=None)

CONFIGS = {"hspark": HSPARK, "paper": PAPER, "dspark": DSPARK}
