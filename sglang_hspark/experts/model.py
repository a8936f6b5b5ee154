"""Predictions of the unique experts that a step touches, as a mean over layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sglang_hspark.experts.ipf import idle_chances
from sglang_hspark.experts.overlaps import MOST_TOKENS, Overlaps


@dataclass(frozen=True)
class ExpertModel:
    """Requests route independently of each other; the constructors differ within a chain."""

    top_k: int
    idle: np.ndarray  # [MOST_TOKENS + 1, layers, experts]: the chance that a chain of n skips it

    @classmethod
    def fit(cls, overlaps: Overlaps) -> "ExpertModel":
        """Maximum entropy, given each expert's rate and its correlations."""
        correlations = overlaps.correlations.reshape(len(overlaps.correlations), -1)
        idle = idle_chances(overlaps.rates.ravel(), correlations, MOST_TOKENS)
        return cls(overlaps.top_k, idle.reshape(-1, *overlaps.rates.shape))

    @classmethod
    def independent(cls, overlaps: Overlaps) -> "ExpertModel":
        """As if neighbours shared no more than the experts' popularity makes them."""
        tokens = np.arange(MOST_TOKENS + 1)[:, None, None]
        return cls(overlaps.top_k, (1 - overlaps.rates) ** tokens)

    @classmethod
    def uniform(cls, experts: int, top_k: int) -> "ExpertModel":
        """As if, besides, all experts were equally popular."""
        return cls.independent(Overlaps.given(experts, top_k, [top_k / experts]))

    def chain(self, tokens: ArrayLike) -> np.ndarray:
        """For so many neighbouring tokens of one request; a number or an array of them."""
        return _unique(self._idle(tokens))

    def apart(self, requests: ArrayLike, tokens: int = 1) -> np.ndarray:
        """For so many requests, a number or an array of them, with `tokens` each."""
        return _unique(self._idle(tokens) ** np.asarray(requests)[..., None, None])

    def batch(self, chains: Sequence[int]) -> float:
        """For requests with these numbers of tokens."""
        tokens, requests = np.unique(np.array(chains, int), return_counts=True)
        return float(_unique((self._idle(tokens) ** requests[:, None, None]).prod(0)))

    def _idle(self, tokens: ArrayLike) -> np.ndarray:
        tokens = np.asarray(tokens)
        if ((tokens < 0) | (tokens > MOST_TOKENS)).any():
            raise ValueError(f"a chain has 0 to {MOST_TOKENS} tokens")
        return self.idle[tokens]


def _unique(idle: np.ndarray) -> np.ndarray:
    return (1 - idle).sum(-1).mean(-1)
