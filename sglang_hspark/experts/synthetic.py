"""Routing drawn from its statistics, for a model whose router is not at hand."""

import numpy as np
from scipy.linalg import lstsq, toeplitz

from sglang_hspark.experts.overlaps import Overlaps

WARM_UP = 64  # tokens drawn and dropped, and four more for each lag


def draw_routing(overlaps: Overlaps, tokens: int, rng: np.random.Generator) -> np.ndarray:
    """One sequence, int [tokens, layers, top_k], with distinct experts for each token.

    An expert's chance is its rate plus a weighted sum of its recent departures from that rate. A
    layer's experts share the weights, so their chances sum to top-k, and the weights solve the
    Yule-Walker equations, so each layer has its overlaps in expectation. Overlaps that would need
    a chance outside 0 to 1, as when they fall faster than geometrically, are met only roughly."""
    rates, weights = overlaps.rates, _weights(overlaps)
    lags = weights.shape[-1]
    drawn = WARM_UP + 4 * lags + tokens
    routing = np.empty((drawn, len(rates), overlaps.top_k), np.intp)
    recent = np.zeros((len(rates), lags, overlaps.experts))  # a ring, by token modulo lags
    for token, choice in enumerate(routing):
        pull = weights[:, :, (token - 1 - np.arange(lags)) % lags] @ recent
        choice[:] = _choose(_within_bounds(rates + pull[:, 0], overlaps.top_k), overlaps.top_k, rng)
        departure = recent[:, token % lags]
        departure[:] = -rates
        departure[np.arange(len(rates))[:, None], choice] += 1
    return routing[drawn - tokens :]


def _weights(overlaps: Overlaps) -> np.ndarray:
    """[layers, 1, lags]"""
    variances = overlaps.rates * (1 - overlaps.rates)
    pooled = (overlaps.correlations * variances).sum(2) / variances.sum(1)
    return np.array([[lstsq(toeplitz(np.r_[1, own[:-1]]), own)[0]] for own in pooled.T])


def _within_bounds(chances: np.ndarray, top_k: int) -> np.ndarray:
    """Each from 0 to 1, and each layer's still summing to top-k."""
    chances = chances.clip(0, 1)
    missing = top_k - chances.sum(1, keepdims=True)
    room = np.where(missing > 0, 1 - chances, chances)
    return chances + missing * room / room.sum(1, keepdims=True)


def _choose(chances: np.ndarray, top_k: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic sampling: lay the chances end to end, shuffled, and pick at points one apart."""
    order = rng.random(chances.shape).argsort(1)
    ends = np.take_along_axis(chances, order, 1).cumsum(1)
    # The margin keeps rounding from putting a point past the end, or two on one expert.
    points = rng.uniform(1e-9, 1 - 1e-9, (len(chances), 1)) + np.arange(top_k)
    return np.take_along_axis(order, (ends[:, None] <= points[:, :, None]).sum(2), 1)
