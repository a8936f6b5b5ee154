import json

import numpy as np
import pytest

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.cost.measure import measure_curve

# The first file format. Every later release must open it whole.
STORED = {
    "base_ms": 5.0,
    "per_request_ms": 0.5,
    "per_context_token_ms": 0.001,
    "verify_tokens": [0, 100, 200],
    "verify_ms": [0.0, 1.0, 3.0],
    "tier_tokens": 16,
    "prefill_token_ms": 0.015,
}


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "curve.json").write_bytes(text.encode(encoding))
    return CostCurve.load(tmp_path / "curve.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_curve_opens_however_it_was_saved(tmp_path, encoding):
    curve = load(tmp_path, json.dumps(STORED, indent=2).replace("\n", "\r\n"), encoding)
    assert {name: getattr(curve, name) for name in STORED} == STORED
    assert curve.step_ms(np.array([50, 150, 400]), 2, 1000) == pytest.approx([7.5, 9, 14])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_ms": -1}, "base_ms"),
        ({"base_ms": float("nan")}, "base_ms"),
        ({"base_ms": "5"}, "base_ms"),
        ({"base_msec": 5}, "base_msec"),
        ({"tier_tokens": 0}, "tier_tokens"),
        ({"verify_ms": [0, 1]}, "same length"),
        ({"verify_ms": [0, 2, 1]}, "verify_ms must not fall"),
        ({"verify_tokens": [0, 100, 100]}, "verify_tokens must rise"),
        ({"base_ms": 0, "per_request_ms": 0, "verify_ms": [0, 0, 1]}, "some time"),
    ],
)
def test_a_bad_curve_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, json.dumps(STORED | change))


TIERS = np.arange(1, 257)


@pytest.mark.parametrize("width", [8, 128])
def test_measuring_recovers_the_cost_through_a_stall(width):
    stalls = iter([900, 0, 0, 0, 0, 0, 0, 1000] + [0] * 99)
    curve = measure_curve(lambda n, tier: 20 + 2 * n + tier / 2 + next(stalls), TIERS, width, 48)
    assert curve.step_ms(np.array([8, 100, 1000]), 5, 0) == pytest.approx([34, 80, 530])


@pytest.mark.parametrize(("width", "most"), [(3, 1), (8, 1), (8, 2), (128, 1), (256, 48)])
def test_measuring_times_only_steps_that_can_occur(width, most):
    def time_step(requests, tier):
        assert requests <= min(most, tier)
        assert tier <= requests * width
        return 10 + tier

    assert measure_curve(time_step, TIERS, width, most).step_ms(
        np.array([20]), 1, 0
    ) == pytest.approx(30)
