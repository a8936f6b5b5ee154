"""How well estimated chances agree with what was accepted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BINS = 10


class Reliability:
    """Sums over equal ranges of the estimate."""

    def __init__(self) -> None:
        self.tokens, self.expected, self.accepted = np.zeros((3, BINS))

    def add(self, chance: NDArray[Any], right: NDArray[np.bool_]) -> "Reliability":
        bins = np.minimum((chance * BINS).astype(np.intp), BINS - 1)
        self.tokens += np.bincount(bins, minlength=BINS)
        self.expected += np.bincount(bins, chance, BINS)
        self.accepted += np.bincount(bins, right, BINS)
        return self

    @property
    def error(self) -> float | None:
        """The expected calibration error, or None before any token."""
        tokens = self.tokens.sum()
        return float(abs(self.expected - self.accepted).sum() / tokens) if tokens else None
