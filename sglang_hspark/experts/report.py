"""Predictions beside routing that they were not fitted on, and the speed-up that they imply."""

from typing import Any, NamedTuple

import numpy as np

from sglang_hspark.experts.model import ExpertModel
from sglang_hspark.experts.overlaps import Overlaps
from sglang_hspark.experts.routing import Routing, count_unique

TOKENS = (2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128, 256)
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
ERRORS_UP_TO = (8, 128)  # tokens
LAGS_SHOWN = 7


class Speculation(NamedTuple):
    chain: int  # draft tokens a request; a step verifies these and the anchor
    acceptance: float  # of each, given those before it
    expert_share: float  # of a one-token step's time

    @property
    def accept_length(self) -> float:
        return sum(self.acceptance**position for position in range(self.chain + 1))

    def speedup(self, model: ExpertModel, batch_size: int) -> float:
        """Over plain decoding, when a step's time is that of reading the weights it touches."""
        plain, verify = (
            self.expert_share * model.apart(batch_size, rows) / model.top_k + 1 - self.expert_share
            for rows in (1, self.chain + 1)
        )
        return float(self.accept_length * plain / verify)


def report(overlaps: Overlaps, held_out: Routing, speculation: Speculation) -> dict[str, Any]:
    """The object that `hspark experts --json` prints."""
    models = {
        "ipf": ExpertModel.fit(overlaps),
        "independent": ExpertModel.independent(overlaps),
        "uniform": ExpertModel.uniform(overlaps.experts, overlaps.top_k),
    }
    measured = count_unique(held_out, overlaps.experts, TOKENS)
    unique = {"measured": measured} | {name: one.chain(TOKENS) for name, one in models.items()}
    errors = {name: np.abs(unique[name] / measured - 1) for name in models}
    seen, lags = Overlaps.measure(held_out, overlaps.experts), len(overlaps.correlations)
    return {
        "experts": overlaps.experts,
        "top_k": overlaps.top_k,
        "overlaps": overlaps.by_lag[:LAGS_SHOWN].tolist(),
        "apart": overlaps.apart,
        "held_out_overlaps": seen.by_lag[: min(lags, LAGS_SHOWN)].tolist(),
        "held_out_apart": seen.apart,
        "rows": [
            {"tokens": tokens} | {name: float(column[at]) for name, column in unique.items()}
            for at, tokens in enumerate(TOKENS)
        ],
        "mean_errors": [
            {"up_to": most}
            | {name: float(own[: TOKENS.index(most) + 1].mean()) for name, own in errors.items()}
            for most in ERRORS_UP_TO
        ],
        **speculation._asdict(),
        "accept_length": speculation.accept_length,
        "speedups": [
            {"batch_size": size}
            | {name: speculation.speedup(model, size) for name, model in models.items()}
            for size in BATCH_SIZES
        ],
    }
