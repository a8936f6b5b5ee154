"""A curve as a sum of terms with weights that are never negative, which is how it is fitted."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import msgspec
import numpy as np

from sglang_hspark.cost.curve import CostCurve, Floats, Load

SCALARS = "base_ms", "per_request_ms", "per_context_token_ms", "per_row_context_token_ms"


def stacked(loads: Iterable[Load]) -> Load:
    return Load(*np.array(list(loads), dtype=np.float64).T)


def _ramps(at: Floats, counts: Sequence[int]) -> list[Floats]:
    """How far `at` is along each stretch between `counts`. The last has no end."""
    ramps = np.maximum(at - np.array(counts[:-1])[:, None], 0) / np.diff(counts)[:, None]
    return [*np.minimum(ramps[:-1], 1), ramps[-1]]


def terms_of(curve: CostCurve, loads: Load) -> Floats:
    """[steps, terms]: SCALARS, the stretches of rows, empty rows, looking up, experts, drafter."""
    tier, requests, context, drafts, filled, rests = loads
    filled = np.minimum(filled, tier)
    terms = [np.ones_like(tier), requests, context, filled * context / requests]
    terms += _ramps(curve.computed(tier, filled), curve.verify_tokens)
    if curve.empty_row_ms is not None:
        terms.append(tier - filled)
    if curve.lookup_ms:
        terms.append(1 - rests)
    if curve.experts:
        terms.append(curve.experts.touched(filled, requests))
    if curve.draft_ms:
        terms += [drafts * term for term in (context, 1, *_ramps(requests, curve.draft_requests))]
    return np.array(terms).T


def weights_of(curve: CostCurve) -> Floats:
    weights = [*(getattr(curve, name) for name in SCALARS), *np.diff(curve.verify_ms)]
    weights[0] += curve.verify_ms[0] - curve.lookup_ms
    if curve.empty_row_ms is not None:
        weights.append(curve.empty_row_ms)
    if curve.lookup_ms:
        weights.append(curve.lookup_ms)
    if curve.experts:
        weights.append(curve.experts.ms)
    if curve.draft_ms:
        weights += [curve.draft_per_context_token_ms, *np.diff(curve.draft_ms, prepend=0)]
    return np.array(weights)


def bends_of(curve: CostCurve, ms: Floats) -> Floats:
    """[inner points of the rows, terms]: times the weights, how far each point lies off the line
    between its neighbours, as a share of its `ms`."""
    bends = np.zeros((len(ms), len(weights_of(curve))))
    for at, (before, after) in enumerate(pairwise(np.diff(curve.verify_tokens))):
        bends[at, len(SCALARS) + at :][:2] = np.array([after, -before]) / (before + after) / ms[at]
    return bends


def weighted(curve: CostCurve, weights: Floats) -> CostCurve:
    """The curve with the same points, and these weights."""
    optional = curve.empty_row_ms is not None, bool(curve.lookup_ms), bool(curve.experts)
    ends = np.cumsum([len(SCALARS), len(curve.verify_tokens) - 1, *optional])
    scalars, rows, empty, lookup, experts, drafter = np.split(weights.copy(), ends)
    scalars[0] = max(scalars[0], 1e-3 * (1 + lookup.sum())) + lookup.sum()
    fields: dict[str, object] = dict(zip(SCALARS, _rounded(scalars), strict=True))
    fields["verify_ms"] = [0.0, *_rounded(rows.cumsum())]
    # A prefill is one very wide step.
    (fields["prefill_token_ms"],) = _rounded(rows[-1:] / np.diff(curve.verify_tokens[-2:]))
    if curve.empty_row_ms is not None:
        (fields["empty_row_ms"],) = _rounded(empty)
    if curve.lookup_ms:
        (fields["lookup_ms"],) = _rounded(lookup.clip(min=1e-6))
    if curve.experts:
        fields["experts"] = msgspec.structs.replace(curve.experts, ms=_rounded(experts)[0])
    if curve.draft_ms:
        (fields["draft_per_context_token_ms"],) = _rounded(drafter[:1])
        fields["draft_ms"] = _rounded(drafter[1:].cumsum())
    return msgspec.structs.replace(curve, **fields)


def _rounded(values: Floats) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]
