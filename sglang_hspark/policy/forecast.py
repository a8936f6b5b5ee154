"""The host's guess at the bids that the device is about to make.

A request's demand counts its tokens that save at least each of SAVINGS, in rows of its own. The
host knows only how the request stood two steps ago: its situation. So it keeps the demands that
lately followed each situation, and deals them out to the batch in several scenarios. Until it has
any, a request is taken to look as it last did, and an unbroken copy to go on.

Each demand is a pair: the chain's, and what the lookup alone would have asked for. Steps with and
without DSpark are kept apart. So are requests that edit, whose novel text soon gives way to a
copy, those that may, and those with little to copy: else edits would buy a later chat empty rows.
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

EDITING_RUN, EDITING_STEPS = 32, 16  # a request edits for so many steps after such a run
LONG_PROMPT = 96  # tokens; a request with as many, or with a prediction, has much to copy from
FIRST_CHANCE = 0.8
KINDS = 3 * SITUATIONS  # of requests with little to copy from, with much, and of those that edit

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


def net_of(demands: NDArray[np.float32], surcharges: NDArray[np.float64]) -> NDArray[np.float32]:
    """The `demands` [requests, scenarios, savings] as the device's bids will rank them: in the
    batch's mean rows, and less each request's surcharge."""
    own = ((SAVINGS + surcharges[:, None]) / (1 + surcharges[:, None])).clip(*SAVINGS[[0, -1]])
    levels = (PAYS + LEVELS_TO_DOUBLE * np.log2(own) + 0.5).astype(np.intp)
    return demands[np.arange(len(demands))[:, None], :, levels].swapaxes(1, 2)


class Forecast:
    cases = 2 * REGIMES * KINDS  # a case: whether DSpark drafts, a regime and a kind

    def __init__(self, pool: int, gamma: int, chain: int, learns: bool) -> None:
        self._gamma, self._chain, self._learns = gamma, chain, learns
        self._situation = np.zeros(pool, np.int64)
        self._run = np.zeros(pool, np.int64)
        self.novel_steps = np.zeros(pool, np.int64)  # a request's latest, in a row
        self._editing = np.zeros(pool, np.int64)  # steps to go
        self._has_much = np.zeros(pool, bool)
        self._seen = np.zeros(self.cases, np.int64)
        # A ring for each case, then each pool row's last demand.
        self._rings = self.cases * KEPT
        self._demands = np.zeros((self._rings + pool, 2, len(SAVINGS)), np.float32)

    def reset(self) -> None:
        self._seen[:] = 0

    def admit(self, row: int, prompt: int = 0, predicts: bool = False) -> None:
        self._situation[row], self.novel_steps[row] = FIRST_STEP, 0
        self._editing[row], self._has_much[row] = 0, predicts or prompt >= LONG_PROMPT

    def cases_of(self, rows: Ints, overhead: float) -> Ints:
        """Once a step: each request's case, if DSpark drafts."""
        situation = self._situation[rows]
        if len(new := rows[situation == FIRST_STEP]):  # gamma tokens of novel text
            survival = np.full((self._gamma, 1), FIRST_CHANCE if self._learns else 1).cumprod(0)
            self._demands[self._rings + new] = (survival * (1 + overhead / 4) >= SAVINGS).sum(0)
            self._situation[new] = SECOND_STEP
        kind = situation + SITUATIONS * np.where(self._editing[rows] > 0, 2, self._has_much[rows])
        return min(int(overhead).bit_length() // 2, REGIMES - 1) * KINDS + kind

    def all_write(self, rows: Ints) -> bool:
        """New text, which is neither the lead-in to an edit nor a pause in one."""
        early = self._has_much[rows] & (self.novel_steps[rows] < EDITING_STEPS)
        return not (early | (self._editing[rows] > 0) | (self._situation[rows] >= BROKEN)).any()

    def undrafted(self, cases: Ints) -> Ints:
        return cases + self.cases // 2

    def guess(
        self, rows: Ints, cases: Ints, overhead: float, room: Ints, far: bool = False
    ) -> NDArray[np.float32]:
        """The demands [requests, scenarios, 2, savings], from the latest ones or from as `far`
        back as they are kept. No request asks for more than its `room`."""
        copying = cases % SITUATIONS >= COPYING
        scenarios = min(max(DRAWS // len(rows), FEWEST_SCENARIOS), MOST_SCENARIOS)
        seen = self._seen[cases, None]
        if self._learns and len(unseen := rows[(seen[:, 0] == 0) & copying]):
            onward = np.minimum(4 * self._run[unseen, None, None], self._chain)
            onward = onward * (overhead**0.5 / 8 >= SAVINGS)  # about a token's there, at even odds
            self._demands[self._rings + unseen] = self._demands[self._rings + unseen].clip(onward)
        age = np.arange(len(rows) * scenarios).reshape(len(rows), -1)
        stride = (seen.clip(max=KEPT) // age.size).clip(min=1) if far else 1
        age = age * stride % np.minimum(seen + (seen == 0), KEPT)
        kept = cases[:, None] * KEPT + (seen - 1 - age) % KEPT
        drawn = np.where(seen > 0, kept, self._rings + rows[:, None])
        most = room.clip(min=0).astype(np.float32)[:, None, None, None]
        return np.minimum(self._demands.take(drawn, axis=0), most)

    def observe(self, cases: Ints, demand: Ints, room: Ints) -> None:
        """What requests in these `cases` went on to ask for. One whose token limit left little
        `room` says nothing of others. The test is on the room alone, or only breaks would pass."""
        if self._learns:
            whole = room >= np.minimum(ROOM_TO_TELL, self._chain)[cases % SITUATIONS]
            cases, demand = cases[whole], demand[whole]
            counts = (cases[:, None] % KINDS == np.arange(KINDS)).cumsum(axis=0)
            earlier = counts[np.arange(len(cases)), cases % KINDS] - 1
            self._demands[cases * KEPT + (self._seen[cases] + earlier) % KEPT] = demand
            self._seen += np.bincount(cases, minlength=len(self._seen))

    def follow(self, rows: Ints, demand: Ints, run: Ints, unbroken: NDArray[np.bool_]) -> None:
        """How `rows` came out of a step: with what `run`, and whether all granted was accepted."""
        longer = COPY_RUNS.searchsorted(run, side="right") - 1
        self._situation[rows] = np.where(
            longer < 0, NOVEL, np.where(unbroken, COPYING + longer, BROKEN)
        )
        self._demands[self._rings + rows], self._run[rows] = demand, run
        self.novel_steps[rows] = (self.novel_steps[rows] + 1) * (longer < 0)
        self._editing[rows] = np.where(run >= EDITING_RUN, EDITING_STEPS, self._editing[rows] - 1)
