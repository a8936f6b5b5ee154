"""The host's guess at the bids that the device is about to make.

A request's demand counts its tokens that save at least each of SAVINGS, in rows of its own. The
host knows only how the request stood two steps ago: its situation. So it keeps the demands that
lately followed each situation, and deals them out to the batch in several scenarios. Until it has
any, a request is taken to look as it last did, and an unbroken copy to go on.

Each demand is a pair: the chain's, and what the lookup alone would have asked for. Steps with and
without a draft are kept apart.
"""

import numpy as np
from numpy.typing import NDArray

from hspark_kernels.common import TOP_LEVEL

LEVELS_TO_DOUBLE = 4
SAVINGS = np.exp2(np.arange(-28, 36, dtype=np.float32) / LEVELS_TO_DOUBLE)  # in rows
PAYS = int(SAVINGS.searchsorted(1))  # the level of the tokens that are just worth their rows

# Situations. The last three are copies, accepted to their last granted token, by their run.
FIRST_STEP, SECOND_STEP, NOVEL, BROKEN, COPYING = range(5)
COPY_RUNS = np.array([8, 32, 128])
SITUATIONS = COPYING + len(COPY_RUNS)
ROOM_TO_TELL = (16, 16, 16, 16, 64, 128, 192)  # by situation: about the most that it asks for

FIRST_CHANCE = 0.8

CHAIN, ALONE = range(2)  # in a pair

REGIMES = 7  # savings grow with a request's overhead, so each fourfold of it is kept apart
KEPT = 256  # demands for each situation in each regime
DRAWS = 256  # scenarios x requests, within the next two
FEWEST_SCENARIOS, MOST_SCENARIOS = 8, 48

_BIDS = (np.arange(TOP_LEVEL.value + 1) + 0.5) / (TOP_LEVEL.value + 1)
_SAVINGS_REACHED = (SAVINGS / 2 ** (1 / 8)).searchsorted(_BIDS / (1 - _BIDS))  # by level

Ints = NDArray[np.int64]


def demand_of(asks: NDArray[np.float32]) -> Ints:
    """[..., savings], from the asks [..., chain] of `choose`."""
    *shape, chain = asks.shape
    chains, bins = asks.size // chain, len(SAVINGS) + 1
    reached = _SAVINGS_REACHED.take((asks * TOP_LEVEL.value).astype(np.intp), mode="clip")
    reached += np.arange(0, chains * bins, bins).reshape(*shape, 1)
    counts = np.bincount(reached.ravel(), minlength=chains * bins).reshape(*shape, bins)
    return chain - counts[..., :-1].cumsum(axis=-1)


class Forecast:
    cases = 2 * REGIMES * SITUATIONS  # a case: whether the step drafts, a regime and a situation

    def __init__(self, pool: int, gamma: int, chain: int, learns: bool) -> None:
        self._gamma, self._chain, self._learns = gamma, chain, learns
        self._situation = np.zeros(pool, np.int64)
        self._run = np.zeros(pool, np.int64)
        self.novel_steps = np.zeros(pool, np.int64)  # a request's latest, in a row
        self._seen = np.zeros(self.cases, np.int64)
        # A ring for each case, then each request's last demand.
        self._rings = self.cases * KEPT
        self._demands = np.zeros((self._rings + pool, 2, len(SAVINGS)), np.float32)

    def reset(self) -> None:
        self._seen[:] = 0

    def admit(self, pool_index: int) -> None:
        self._situation[pool_index], self.novel_steps[pool_index] = FIRST_STEP, 0

    def cases_of(self, pool_indices: Ints, overhead: float) -> Ints:
        """Once a step: each request's case, if the step drafts."""
        situation = self._situation[pool_indices]
        if len(new := pool_indices[situation == FIRST_STEP]):  # gamma tokens of novel text
            survival = np.full((self._gamma, 1), FIRST_CHANCE if self._learns else 1).cumprod(0)
            self._demands[self._rings + new] = (survival * (1 + overhead / 4) >= SAVINGS).sum(0)
            self._situation[new] = SECOND_STEP
        return min(int(overhead).bit_length() // 2, REGIMES - 1) * SITUATIONS + situation

    def undrafted(self, cases: Ints) -> Ints:
        return cases + self.cases // 2

    def guess(
        self, pool_indices: Ints, cases: Ints, overhead: float, room: Ints
    ) -> NDArray[np.float32]:
        """The demands [requests, scenarios, 2, savings], from the latest ones. No request asks for
        more than its `room`."""
        copying = cases % SITUATIONS >= COPYING
        scenarios = min(max(DRAWS // len(pool_indices), FEWEST_SCENARIOS), MOST_SCENARIOS)
        seen = self._seen[cases, None]
        if self._learns and len(unseen := pool_indices[(seen[:, 0] == 0) & copying]):
            onward = np.minimum(4 * self._run[unseen, None, None], self._chain)
            onward = onward * (overhead**0.5 / 8 >= SAVINGS)  # about a token's there, at even odds
            self._demands[self._rings + unseen] = self._demands[self._rings + unseen].clip(onward)
        age = np.arange(len(pool_indices) * scenarios).reshape(len(pool_indices), -1)
        age = age % np.minimum(seen + (seen == 0), KEPT)
        kept = cases[:, None] * KEPT + (seen - 1 - age) % KEPT
        drawn = np.where(seen > 0, kept, self._rings + pool_indices[:, None])
        most = room.clip(min=0).astype(np.float32)[:, None, None, None]
        return np.minimum(self._demands.take(drawn, axis=0), most)

    def observe(self, cases: Ints, demand: Ints, room: Ints) -> None:
        """What requests in these `cases` went on to ask for. One whose token limit left little
        `room` says nothing of others. The test is on the room alone, or only breaks would pass."""
        if self._learns:
            whole = room >= np.minimum(ROOM_TO_TELL, self._chain)[cases % SITUATIONS]
            cases, demand = cases[whole], demand[whole]
            counts = (cases[:, None] % SITUATIONS == np.arange(SITUATIONS)).cumsum(axis=0)
            earlier = counts[np.arange(len(cases)), cases % SITUATIONS] - 1
            self._demands[cases * KEPT + (self._seen[cases] + earlier) % KEPT] = demand
            self._seen += np.bincount(cases, minlength=len(self._seen))

    def follow(
        self, pool_indices: Ints, demand: Ints, run: Ints, unbroken: NDArray[np.bool_]
    ) -> None:
        """How requests came out of a step: with what `run`, and if all granted was accepted."""
        longer = COPY_RUNS.searchsorted(run, side="right") - 1
        self._situation[pool_indices] = np.where(
            longer < 0, NOVEL, np.where(unbroken, COPYING + longer, BROKEN)
        )
        self._demands[self._rings + pool_indices], self._run[pool_indices] = demand, run
        self.novel_steps[pool_indices] = (self.novel_steps[pool_indices] + 1) * (longer < 0)
