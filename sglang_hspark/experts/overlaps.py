"""Routing statistics: how often each expert is chosen, and chosen again some tokens later.

The overlap at a lag is the share of a token's experts that the token so far after it also chooses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import toeplitz
from scipy.optimize import brentq

from sglang_hspark.experts.routing import Routing, running_counts, sequences_of

MOST_TOKENS = 256  # the longest chain and its anchor
# Far lags are measured in bands, each given by its last lag, which keeps their noise down.
BANDS = (1, 2, 3, 4, 5, 7, 11, 15, 31, 63, 127, MOST_TOKENS - 1)
UNSEEN = 0.5  # choices credited to every expert, so that none is ruled out by a short sample
SLACK = 1e-9  # for rounding


@dataclass(frozen=True)
class Overlaps:
    top_k: int
    rates: np.ndarray  # [layers, experts]: the chance that a token chooses the expert
    correlations: np.ndarray  # [lags, layers, experts]: of that choice, at lags 1, 2, ...

    @classmethod
    def measure(cls, routing: Routing, experts: int) -> "Overlaps":
        """From a router's choices. Lags that the sequences are too short for repeat the last."""
        sequences = sequences_of(routing, experts)
        tokens, top_k = sum(map(len, sequences)), sequences[0].shape[2]
        tallies = zip(*(_tally(one, experts) for one in sequences), strict=True)
        chosen, both, pairs = (np.sum(parts, axis=0) for parts in tallies)
        if not pairs[0]:
            raise ValueError("no sequence has two tokens")
        rates = (chosen + UNSEEN) / (tokens + UNSEEN * experts / top_k)
        known = max(1, int((np.minimum.accumulate(pairs) >= tokens / 2).sum()))
        seen = chosen / tokens
        covariances = both[:known] / pairs[:known, None, None] - seen**2
        bands = np.clip(covariances / (rates * (1 - rates)), -1, 1).astype(np.float32)
        band_of_lag = np.searchsorted(BANDS[: known - 1], np.arange(1, MOST_TOKENS))
        return cls(top_k, rates, bands[band_of_lag])

    @classmethod
    def given(
        cls, experts: int, top_k: int, overlaps: Sequence[float], apart: float | None = None
    ) -> "Overlaps":
        """From the overlaps at lags 1, 2, ... and that between tokens of different requests.

        Without `apart`, all experts are equally popular. One layer stands for all."""
        if not 0 < top_k < experts:
            raise ValueError(f"top-k must be from 1 to {experts - 1}, not {top_k}")
        if not 0 < len(overlaps) < MOST_TOKENS or not all(0 <= one <= 1 for one in overlaps):
            raise ValueError(f"give 1 to {MOST_TOKENS - 1} overlaps, each from 0 to 1")
        rates = _rates(experts, top_k, top_k / experts if apart is None else apart)
        chance = (rates**2).sum() / top_k
        correlations = (np.array(overlaps) - chance) / (1 - chance)
        # Below this, some expert would be chosen, or skipped, twice with a negative chance.
        rarer = np.minimum(rates, 1 - rates).min()
        if min(overlaps) < (least := chance - (1 - chance) * rarer / (1 - rarer)) - SLACK:
            raise ValueError(f"with these experts every overlap must be at least {least:.4g}")
        _check_consistent(correlations)
        shape = (len(overlaps), 1, experts)
        return cls(top_k, rates[None], np.broadcast_to(correlations[:, None, None], shape))

    @property
    def experts(self) -> int:
        return self.rates.shape[1]

    @property
    def apart(self) -> float:
        """The overlap between tokens of different requests."""
        return float((self.rates**2).sum(1).mean() / self.top_k)

    @property
    def by_lag(self) -> np.ndarray:
        """[lags]: the overlap at lags 1, 2, ..., averaged over the layers."""
        covariances = self.correlations * (self.rates * (1 - self.rates))
        return self.apart + covariances.sum(2).mean(1) / self.top_k


def _tally(sequence: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Choices [layers, experts], pairs that share one [bands, layers, experts], pairs [bands]."""
    tokens, layers, _ = sequence.shape
    counts = running_counts(sequence, experts).reshape(tokens + 1, -1)
    cells = (sequence + experts * np.arange(layers)[:, None]).reshape(tokens, -1)
    # [1 + bands, tokens]: a band's partners of token t lie from one row's end to the next's.
    ends = np.minimum(np.add.outer((0, *BANDS), np.arange(1, tokens + 1)), tokens)
    again = np.diff(counts[ends[:, :, None], cells], axis=0)
    both = [np.bincount(cells.ravel(), band.ravel(), layers * experts) for band in again]
    return (
        counts[-1].reshape(layers, experts).copy(),
        np.reshape(both, (-1, layers, experts)),
        np.diff(ends, axis=0).sum(1),
    )


def _rates(experts: int, top_k: int, apart: float) -> np.ndarray:
    """Popularities whose odds fall geometrically with rank, as steeply as `apart` needs."""
    if not top_k / experts <= apart <= 0.9:
        raise ValueError(
            f"the overlap between requests must be from {top_k / experts:.4g}, "
            f"which equally popular experts give, to 0.9"
        )

    def falling(slope: float) -> np.ndarray:
        def rates(level: float) -> np.ndarray:
            return (1 + np.tanh(level - slope * np.arange(experts))) / 2

        return rates(brentq(lambda level: rates(level).sum() - top_k, -20, 20 + slope * experts))

    def excess(slope: float) -> float:
        return (falling(slope) ** 2).sum() / top_k - apart

    return falling(brentq(excess, 0, 10) if excess(0) < -SLACK else 0)


def _check_consistent(correlations: np.ndarray) -> None:
    """Conditions that every routing meets, though they don't prove that one exists."""
    distance = 1 - np.r_[1, correlations]  # by lag; in proportion to the experts not shared
    hop, whole = np.triu_indices(len(distance))
    shortcut = distance[whole] > distance[hop] + distance[whole - hop] + SLACK
    if shortcut.any() or np.linalg.eigvalsh(toeplitz(1 - distance)).min() < -SLACK:
        raise ValueError("no routing has these overlaps: they contradict each other")
