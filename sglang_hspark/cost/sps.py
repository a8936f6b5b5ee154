"""A curve from one of DSpark's tables of steps per second."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from sglang_hspark.cost.curve import VERSION, CostCurve, Experts
from sglang_hspark.cost.measure import least_squares

PROFILED_ROWS = 8  # a request, at the most
MOST_POINTS = 16  # each is a term that the learner fits between two steps


def curve_of_table(table: Any, experts: Experts | None = None) -> CostCurve | None:
    """`table` is SGLang's, of either kind. None if it has a single probe, as SGLang's blank has.
    Its times include drafting, and have no context term. The bend in them goes to `experts`."""
    per_request = 0.0
    if hasattr(table, "bias_seconds"):
        rows, alpha = table.m_probes, 1e3 * np.array(table.alpha_seconds)
        if len(alpha) > 1:
            per_request = max(np.polyfit(table.bs_probes, alpha, 1)[0], 0)
        fixed = (alpha - per_request * np.array(table.bs_probes)).mean()
        ms = 1e3 * (table.bias_seconds + np.array(table.theta_seconds)) + fixed
    else:
        rows, speeds = table.sample_batch_tokens, np.array(table.sample_steps_per_sec)
        if (speeds <= 0).any():
            raise ValueError("sample_steps_per_sec must be above 0")
        ms = 1e3 / speeds
    if len(rows) < 2:
        return None
    if experts:
        at = np.maximum(rows, 1)
        touched = experts.touched(at, np.maximum(at / PROFILED_ROWS, 1))
        terms = np.array([np.ones(len(at)), at, touched]).T / ms.clip(min=1e-3)[:, None]
        experts = replace(experts, ms=float(least_squares(terms, np.ones(len(at)))[-1]))
        ms = ms - experts.ms * touched
    # Noise can only add time, so a wider step that ran faster corrects the narrower ones.
    ms = np.minimum.accumulate(ms[::-1])[::-1].clip(min=1e-3)
    if len(rows) > MOST_POINTS:
        fewer = np.unique(np.geomspace(max(rows[0], 1), rows[-1], MOST_POINTS).round()).astype(int)
        rows, ms = fewer.tolist(), np.interp(fewer, rows, ms)
    return CostCurve(
        version=VERSION,
        base_ms=float(ms[0]),
        per_request_ms=float(per_request),
        verify_tokens=list(rows),
        verify_ms=(ms - ms[0]).tolist(),
        experts=experts,
    )
