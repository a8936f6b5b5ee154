"""A curve as a sum of terms with weights that are never negative, which is how it is fitted."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from sglang_hspark.cost.curve import WINDOW_RATES, CostCurve, Floats, Load


def stacked(loads: Iterable[Load]) -> Load:
    return Load(*np.array(list(loads), dtype=np.float64).T)


def _ramps(at: Floats, counts: Sequence[int]) -> list[Floats]:
    """How far `at` is along each stretch between `counts`. The last has no end."""
    ramps = np.maximum(at - np.array(counts[:-1])[:, None], 0) / np.diff(counts)[:, None]
    return [*np.minimum(ramps[:-1], 1), ramps[-1]]


def _groups(curve: CostCurve) -> dict[str, list[float]]:
    """The weights of the terms that this curve has, by the field that holds them. Each stretch
    between two points is a term, and the rows' stretches come first."""
    groups = {"verify_ms": [*np.diff(curve.verify_ms)]}
    groups |= {name: [rate] for name, rate in curve.rates.items()}
    groups["base_ms"][0] += curve.verify_ms[0]
    if curve.draft_ms:
        groups["draft_ms"] = [*np.diff(curve.draft_ms, prepend=0)]
    return groups


def weights_of(curve: CostCurve) -> Floats:
    return np.concatenate(list(_groups(curve).values()))


def terms_of(curve: CostCurve, loads: Load) -> Floats:
    """[steps, terms], in the order of the weights."""
    ones = np.ones_like(loads.tier)
    terms = {name: ones * amount for name, amount in curve.amounts(loads).items()}
    terms["verify_ms"] = _ramps(loads.tier, curve.verify_tokens)
    if curve.draft_ms:
        stretches = _ramps(loads.requests, curve.draft_requests)
        terms["draft_ms"] = loads.drafts * np.array([ones, *stretches])
    return np.vstack([terms[name] for name in _groups(curve)]).T


def bends_of(curve: CostCurve, ms: Floats) -> Floats:
    """[inner points of the rows, terms]: times the weights, how far each point lies off the line
    between its neighbours, as a share of its `ms`."""
    bends = np.zeros((len(ms), len(weights_of(curve))))
    for at, (before, after) in enumerate(pairwise(np.diff(curve.verify_tokens))):
        bends[at, at : at + 2] = np.array([after, -before]) / (before + after) / ms[at]
    return bends


def rounded(values: Floats) -> list[float]:
    """To five digits, which keeps a curve's file readable."""
    return [float(f"{value:.5g}") for value in values.tolist()]


def weighted(curve: CostCurve, weights: Floats) -> CostCurve:
    """The curve with the same points, and these weights."""
    groups = _groups(curve)
    ends = np.cumsum(list(map(len, groups.values())))
    parts = dict(zip(groups, np.split(weights.copy(), ends[:-1]), strict=True))
    parts["base_ms"] = parts["base_ms"].clip(min=1e-3)  # a step must take some time
    parts["verify_ms"] = np.append(0, parts["verify_ms"])
    fields: dict[str, Any] = {}
    for name, part in parts.items():
        points = rounded(part.cumsum())
        fields[name] = points if len(points) > 1 else points[0]
    if curve.experts:
        fields["experts"] = msgspec.structs.replace(curve.experts, ms=fields["experts"])
    if curve.window:
        own = {name: fields.pop(name) for name in WINDOW_RATES}
        fields["window"] = msgspec.structs.replace(curve.window, **own)
    return msgspec.structs.replace(curve, **fields)
