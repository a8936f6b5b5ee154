"""The chance that a chain leaves an expert idle, from pairwise statistics, by maximum entropy.

Arrays end in one axis of experts, of any layer; each expert is fitted by itself.
"""

from itertools import combinations

import numpy as np

WINDOW = 4  # tokens; IPF holds 2 ** WINDOW patterns an expert
SWEEPS = 200
TOLERANCE = 1e-4  # on any pair's chances, in the mean over experts
TINY = 1e-12


def fit_patterns(rates: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """[2] * (lags + 1) + [experts]: the chance of each on/off pattern over neighbouring tokens.

    Iterative proportional fitting: scale the table to each pair's 2 x 2 chances in turn. From a
    flat start it converges to the table of greatest entropy that has them."""
    tokens = len(correlations) + 1
    differ = np.minimum((1 - correlations) * rates * (1 - rates), np.minimum(rates, 1 - rates))
    pairs = np.array([[1 - rates - differ, differ], [differ, rates - differ]], np.float32)
    pairs = pairs.clip(TINY)
    table = np.ones((2,) * tokens + rates.shape, np.float32)
    for _ in range(SWEEPS):
        error = 0.0
        for first, second in combinations(range(tokens), 2):
            others = tuple(set(range(tokens)) - {first, second})
            fitted = table.sum(others, keepdims=True)
            wanted = pairs[:, :, second - first - 1].reshape(fitted.shape)
            error = max(error, np.abs(fitted - wanted).mean())
            table *= wanted / fitted.clip(TINY)
        if error < TOLERANCE:
            break
    return table


def partial_correlations(correlations: np.ndarray) -> np.ndarray:
    """[lags, experts]: what a token so far back adds to those between (Levinson and Durbin)."""
    backwards = np.array(correlations[::-1], np.float32)
    lags = len(backwards)
    weights, partial = np.zeros_like(backwards), np.zeros_like(backwards)
    unexplained = np.ones_like(backwards[0])
    for lag in range(lags):
        explained = np.einsum("le,le->e", weights[:lag], backwards[lags - lag :])
        partial[lag] = (backwards[-1 - lag] - explained) / unexplained.clip(TINY)
        # Estimates from a sample can contradict each other; such a lag adds nothing.
        partial[lag, np.abs(partial[lag]) > 1] = 0
        weights[:lag] -= partial[lag] * weights[:lag][::-1]
        weights[lag] = partial[lag]
        unexplained *= 1 - partial[lag] ** 2
    return partial


def idle_chances(rates: np.ndarray, correlations: np.ndarray, tokens: int) -> np.ndarray:
    """[tokens + 1, experts]: the chance that none of n = 0, 1, ... neighbours chooses the expert.

    Past the window, the chance of waking after n idle tokens is that after n - 1, times one less
    the partial correlation at lag n. Past the last known lag it stays, as in a Markov chain."""
    table = fit_patterns(rates, correlations[: WINDOW - 1])
    window = table.ndim - 1
    idle = np.array([table[(0,) * n].reshape(-1, len(rates)).sum(0) for n in range(window + 1)])
    waking = 1 - idle[1:] / idle[:-1].clip(TINY)
    waking[0] = rates  # which the table misses if a short sample's pairs contradict each other
    fading = np.ones((tokens - window, len(rates)), np.float32)
    far = partial_correlations(correlations)[window - 1 : tokens - 1]
    fading[: len(far)] -= far
    waking = np.concatenate([waking, waking[-1] * fading.cumprod(0)]).clip(0, 1)
    return np.concatenate([np.ones((1, len(rates))), (1 - waking).cumprod(0)])
