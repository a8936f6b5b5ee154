"""Routing: the experts that each token chose, int [tokens, layers, top_k], one array a sequence."""

from collections.abc import Sequence

import numpy as np

Routing = np.ndarray | Sequence[np.ndarray]


def sequences_of(routing: Routing, experts: int) -> list[np.ndarray]:
    """One sequence or several, checked, as a list."""
    given = [routing] if isinstance(routing, np.ndarray) and routing.ndim == 3 else routing
    sequences = [one for one in map(np.asarray, given) if one.size]
    if not sequences:
        raise ValueError("the routing has no token")
    for one in sequences:
        if one.ndim != 3 or one.shape[1:] != sequences[0].shape[1:] or one.dtype.kind not in "iu":
            raise ValueError("routing is int [tokens, layers, top_k], alike in every sequence")
        if one.min() < 0 or one.max() >= experts:
            raise ValueError(f"the routing names an expert outside 0 to {experts - 1}")
        if not np.diff(np.sort(one)).all():
            raise ValueError("a token chooses one expert twice")
    return [one.astype(np.intp) for one in sequences]


def running_counts(sequence: np.ndarray, experts: int) -> np.ndarray:
    """[tokens + 1, layers, experts]: how many of the first t tokens chose each expert."""
    counts = np.zeros((len(sequence) + 1, sequence.shape[1], experts), np.int32)
    np.put_along_axis(counts[1:], sequence, 1, axis=2)
    return np.cumsum(counts, axis=0, out=counts)


def count_unique(routing: Routing, experts: int, tokens: Sequence[int]) -> np.ndarray:
    """Mean unique experts a layer, over every run of so many neighbouring tokens."""
    unique, runs = np.zeros(len(tokens)), np.zeros(len(tokens))
    for sequence in sequences_of(routing, experts):
        counts = running_counts(sequence, experts)
        for at, length in enumerate(tokens):
            touched = counts[length:] > counts[:-length]
            unique[at] += np.count_nonzero(touched) / sequence.shape[1]
            runs[at] += len(touched)
    if not runs.all():
        raise ValueError(f"no sequence has {max(tokens)} tokens")
    return unique / runs
