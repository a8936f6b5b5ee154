"""A curve as a sum of terms with weights that are never negative, which is how it is fitted."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from sglang_hspark.cost.curve import CostCurve, Floats, Load

SCALARS = (
    *("base_ms", "per_request_ms", "after_prefill_ms"),
    *("per_context_token_ms", "per_row_context_token_ms"),
)


def stacked(loads: Iterable[Load]) -> Load:
    return Load(*np.array(list(loads), dtype=np.float64).T)


def _ramps(at: Floats, counts: Sequence[int]) -> list[Floats]:
    """How far `at` is along each stretch between `counts`. The last has no end."""
    ramps = np.maximum(at - np.array(counts[:-1])[:, None], 0) / np.diff(counts)[:, None]
    return [*np.minimum(ramps[:-1], 1), ramps[-1]]


def _groups(curve: CostCurve) -> dict[str, list[float]]:
    """The weights of the terms that this curve has, by the field that holds them."""
    groups = {name: [getattr(curve, name)] for name in SCALARS}
    groups["base_ms"][0] += curve.verify_ms[0] - curve.lookup_ms
    groups["verify_ms"] = [*np.diff(curve.verify_ms)]
    if curve.empty_row_ms is not None:
        groups["empty_row_ms"] = [curve.empty_row_ms]
    if curve.lookup_ms:
        groups["lookup_ms"] = [curve.lookup_ms]
    if curve.experts:
        groups["experts"] = [curve.experts.ms]
    if curve.window:
        groups["per_token_ms"] = [curve.window.per_token_ms]
        groups["per_row_token_ms"] = [curve.window.per_row_token_ms]
    if curve.draft_ms:
        groups["draft_per_context_token_ms"] = [curve.draft_per_context_token_ms]
        groups["draft_ms"] = [*np.diff(curve.draft_ms, prepend=0)]
    return groups


def weights_of(curve: CostCurve) -> Floats:
    return np.concatenate(list(_groups(curve).values()))


def terms_of(curve: CostCurve, loads: Load) -> Floats:
    """[steps, terms], in the order of the weights."""
    tier, requests, context, drafts, filled, rests, *_ = loads
    filled = np.minimum(filled, tier)
    held, seen = loads.within(curve.window.tokens if curve.window else 0)
    terms = {
        "base_ms": np.ones_like(tier),
        "per_request_ms": requests,
        "per_context_token_ms": context,
        "per_row_context_token_ms": filled * context * loads.skew / requests,
        "per_token_ms": held,
        "per_row_token_ms": filled * seen,
        "after_prefill_ms": loads.after_prefill,
        "verify_ms": _ramps(curve.computed(tier, filled), curve.verify_tokens),
        "empty_row_ms": tier - filled,
        "lookup_ms": 1 - rests,
        "experts": curve.experts and curve.experts.touched(filled, requests),
        "draft_per_context_token_ms": drafts * context,
        "draft_ms": curve.draft_ms
        and drafts * np.array([np.ones_like(tier), *_ramps(requests, curve.draft_requests)]),
    }
    return np.vstack([terms[name] for name in _groups(curve)]).T


def bends_of(curve: CostCurve, ms: Floats) -> Floats:
    """[inner points of the rows, terms]: times the weights, how far each point lies off the line
    between its neighbours, as a share of its `ms`."""
    bends = np.zeros((len(ms), len(weights_of(curve))))
    for at, (before, after) in enumerate(pairwise(np.diff(curve.verify_tokens))):
        bends[at, len(SCALARS) + at :][:2] = np.array([after, -before]) / (before + after) / ms[at]
    return bends


def rounded(values: Floats) -> list[float]:
    """To five digits, which keeps a curve's file readable."""
    return [float(f"{value:.5g}") for value in values.tolist()]


def weighted(curve: CostCurve, weights: Floats) -> CostCurve:
    """The curve with the same points, and these weights."""
    groups = _groups(curve)
    ends = np.cumsum(list(map(len, groups.values())))
    parts = dict(zip(groups, np.split(weights.copy(), ends[:-1]), strict=True))
    # At 0 a curve would lose its lookup's term, and a resting step might take no time.
    lookup = parts.get("lookup_ms", np.zeros(0))
    lookup[:] = lookup.clip(min=1e-6)
    parts["base_ms"] = parts["base_ms"].clip(min=1e-3 * (1 + lookup.sum())) + lookup.sum()
    parts["verify_ms"] = np.append(0, parts["verify_ms"])
    fields: dict[str, Any] = {}
    for name, part in parts.items():
        points = rounded(part.cumsum())
        fields[name] = points if len(points) > 1 else points[0]
    if curve.experts:
        fields["experts"] = msgspec.structs.replace(curve.experts, ms=fields["experts"])
    if curve.window:
        own = {name: fields.pop(name) for name in ("per_token_ms", "per_row_token_ms")}
        fields["window"] = msgspec.structs.replace(curve.window, **own)
    return msgspec.structs.replace(curve, **fields)
