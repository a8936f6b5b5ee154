"""A cost curve from a few timed steps."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from sglang_hspark.cost.curve import VERSION, CostCurve, Experts, Floats, Load, Window
from sglang_hspark.cost.terms import bends_of, stacked, terms_of, weighted

SHORT, LONG = 64, 2048  # a request's context, in tokens
LONGER = 8192, 32768, 100_000  # on to an agent's, each about four times the last
WIDE = 64  # rows, which at such contexts take about as long as reading them does
CROWDS = (1, 4, 16, 64, 256)  # requests
SLOWEST = 14  # a sweep ends before a step that may take so many times as long as the first of all
ROUNDS, FEWEST_ROUNDS, PATIENCE_MS = 4, 2, 7000  # no further round begins after so long
LEAST_NOISE, USUAL_BEND = 0.02, 0.07  # in a step's time, and in the line through the rows' points


class Limits(NamedTuple):
    """Of the steps that a server can run."""

    tiers: NDArray[np.int64]
    width: int  # rows a request
    requests: int
    context: int  # tokens a request
    drafter: bool
    kv_tokens: int = 2**31  # that the requests can hold between them
    widths: tuple[int, ...] = ()  # that all requests share, unless chains are packed


def _sweeps(limits: Limits) -> Iterator[list[Load]]:
    """Each goes from light steps to heavy ones."""
    tiers = limits.tiers[limits.tiers <= limits.width * limits.requests]
    tiers = tiers if len(tiers) else limits.tiers[:1]
    short = min(SHORT, limits.context // 4)

    def load(rows: int, requests: int, context: int, drafts: bool = False) -> Load:
        tier = int(tiers.take(tiers.searchsorted(rows), mode="clip"))
        requests = min(max(requests, -(-tier // limits.width)), limits.requests, tier)
        if limits.widths:
            fitting = [width for width in limits.widths if requests * width <= tier]
            filled = requests * max(fitting, default=limits.widths[0])
            tier = int(tiers.take(tiers.searchsorted(filled), mode="clip"))
        context = max(min(context, limits.context, limits.kv_tokens // requests), 1)
        return Load(tier, requests, requests * context, drafts)

    doublings = [2**power for power in range(int(tiers[-1]).bit_length() + 1)]
    yield [load(rows, 1, short) for rows in doublings]
    yield [load(rows, 1, LONG) for rows in doublings[4::2]]
    crowds = [min(requests, limits.requests) for requests in CROWDS]
    for context in (short, LONG):
        for drafts in {False, limits.drafter}:
            yield [load(requests, requests, context, drafts) for requests in crowds]
    for rows in (1, WIDE):
        for drafts in {False, limits.drafter}:
            yield [load(rows, 1, context, drafts) for context in (LONG, *LONGER)]


def _time(time_step: Callable[[Load], float], limits: Limits) -> dict[Load, list[float]]:
    """Each step in a few interleaved rounds: the first pays for compiling, and a stall hits one
    round only."""
    times: dict[Load, list[float]] = {}

    def again(load: Load) -> float:
        times.setdefault(load, []).append(time_step(load))
        return min(times[load])

    sweeps = [list(dict.fromkeys(sweep)) for sweep in _sweeps(limits) if sweep]
    bar = SLOWEST * min(again(sweeps[0][0]) for _ in range(ROUNDS))
    for sweep in sweeps:
        for at, load in enumerate(sweep):
            last = sweep[max(at - 1, 0)]
            longer = (load.context / load.requests) / (last.context / last.requests)
            # A line through the rows or the requests needs two points, whatever they take.
            if at > 1 or longer > 1:
                growth = max(load.tier / last.tier, longer)
                # A slow step is believed the second time.
                if min(times[last]) * growth > bar and again(last) * growth > bar:
                    break
            if load not in times:
                again(load)
    for done in range(1, ROUNDS):
        if done < FEWEST_ROUNDS or sum(map(sum, times.values())) < PATIENCE_MS:
            for load in times:
                again(load)
    return times


def measure_curve(
    time_step: Callable[[Load], float],
    limits: Limits,
    experts: Experts | None = None,
    window: Window | None = None,
) -> CostCurve:
    """`time_step` runs a step and gives its milliseconds. What is timed depends on those, so they
    must be the same on every rank. The times in `experts` and `window` are fitted with the rest."""
    rounds = {load: sorted(each) for load, each in _time(time_step, limits).items()}
    times = {load: each[0] for load, each in rounds.items()}
    noise = max(float(np.median([each[1] / each[0] for each in rounds.values()])) - 1, LEAST_NOISE)

    def points(counts: set[int]) -> list[int]:
        return sorted(counts if len(counts) > 1 else counts | {2 * max(counts)})

    rows = points({load.tier for load in times})
    crowds = points({load.requests for load in times if load.drafts}) if limits.drafter else []
    curve = CostCurve(
        version=VERSION,
        base_ms=1,
        verify_tokens=rows,
        verify_ms=[0] * len(rows),
        draft_requests=crowds,
        draft_ms=[0] * len(crowds),
        experts=experts,
        window=window,
    )
    terms = terms_of(curve, stacked(times)) / np.array(list(times.values()))[:, None]
    # Noise is smoothed, and the experts' term gets the bend that it causes.
    at_points = [min(ms for load, ms in times.items() if load.tier >= at) for at in rows[1:-1]]
    system = np.vstack([terms, noise / USUAL_BEND * bends_of(curve, np.array(at_points))])
    curve = weighted(curve, least_squares(system, np.arange(len(system)) < len(terms)))
    return msgspec.structs.replace(curve, tier_tokens=int(limits.tiers[0]))


def least_squares(system: Floats, wanted: NDArray[np.generic]) -> Floats:
    """With no weight below 0. Terms differ in size by many orders, so they are scaled first."""
    scale = np.linalg.norm(system, axis=0).clip(min=1e-12)
    return nnls(system / scale, wanted.astype(np.float64), maxiter=100 * len(scale))[0] / scale
