"""Routing statistics, the predictions made from them, and routing drawn from them."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import betaln
from scipy.stats import entropy

from sglang_hspark.experts.ipf import fit_patterns, idle_chances
from sglang_hspark.experts.model import ExpertModel
from sglang_hspark.experts.overlaps import MOST_TOKENS, Overlaps
from sglang_hspark.experts.routing import count_unique
from sglang_hspark.experts.synthetic import draw_routing

SEEDS = st.integers(0, 2**32)
LENGTHS = np.arange(MOST_TOKENS + 1)


def router(rng, requests, tokens, experts=32, top_k=4, layers=3):
    """Top-k of scores that have a popular part, a request's own, a drifting one and noise."""
    drift = rng.normal(size=(requests, tokens, layers, experts))
    for token in range(1, tokens):
        drift[:, token] = 0.7 * drift[:, token - 1] + 0.7 * drift[:, token]
    popular = np.random.default_rng(0).normal(size=(layers, experts))
    topic = rng.normal(size=(requests, 1, layers, experts))
    scores = 0.6 * popular + 0.4 * topic + 0.8 * drift + rng.normal(size=drift.shape)
    return scores.argsort()[..., :top_k]


def overlap(sequences, lag):
    shared = [(one[lag:, :, :, None] == one[:-lag, :, None]).any(3) for one in sequences]
    return np.concatenate(shared).mean()


@given(SEEDS)
def test_counts_and_overlaps_are_those_of_sets(seed):
    rng = np.random.default_rng(seed)
    sequences = [router(rng, 1, tokens)[0] for tokens in (rng.integers(20, 40), 1, 60)]
    runs = [one[at : at + 5] for one in sequences for at in range(len(one) - 4)]
    unique = np.mean([len(set(run[:, layer].flat)) for run in runs for layer in range(3)])
    assert count_unique(sequences, 32, [1, 5]) == pytest.approx([4, unique])

    measured = Overlaps.measure(sequences, 32)
    assert measured.rates.sum(1) == pytest.approx(4)
    # The credit for unseen experts moves the figure a little in so short a sample.
    assert measured.by_lag[:5] == pytest.approx(
        [overlap(sequences, lag) for lag in range(1, 6)], abs=0.015
    )


def test_no_pair_spans_two_sequences():
    sequences = [np.full((50, 1, 1), expert) for expert in (0, 1) * 20]
    assert Overlaps.measure(sequences, 2).by_lag == pytest.approx(1)


def test_ipf_has_the_pairs_and_no_interaction_of_more():
    rate, correlations = 0.2, np.array([0.4, 0.3, 0.25])
    table = fit_patterns(np.array([rate]), correlations[:, None]).ravel()
    patterns = np.array(list(product((0, 1), repeat=4)))
    pairs = list(combinations(range(4), 2))
    both = np.array([patterns[:, one] * patterns[:, other] for one, other in pairs]).T
    wanted = [rate**2 + correlations[other - one - 1] * rate * (1 - rate) for one, other in pairs]
    assert table @ patterns == pytest.approx(rate, abs=1e-3)
    assert table @ both == pytest.approx(wanted, abs=1e-3)
    # Parity over three tokens moves no pair's chances, so it can only lower the entropy.
    for triple, nudge in product(combinations(range(4), 3), (1e-3, -1e-3)):
        assert entropy(table + nudge * (-1) ** patterns[:, triple].sum(1)) < entropy(table)


@pytest.mark.parametrize("lags", [1, 2, 40])
def test_a_markov_chain_is_exact_at_every_length(lags):
    rate, stay = 0.05, 0.4
    idle = idle_chances(np.array([rate]), stay ** np.arange(1, lags + 1)[:, None], MOST_TOKENS)
    exact = (1 - rate) * (1 - rate * (1 - stay)) ** LENGTHS[:-1]
    assert idle[1:, 0] == pytest.approx(exact, rel=0.01)


def test_a_rate_that_differs_between_requests_keeps_experts_idle_for_long():
    on, off = 0.8, 15.2  # of the rate's beta distribution
    correlations = np.full((MOST_TOKENS - 1, 1), 1 / (on + off + 1))
    idle = idle_chances(np.array([on / (on + off)]), correlations, MOST_TOKENS)
    exact = np.exp(betaln(on, off + LENGTHS) - betaln(on, off))
    assert idle[:, 0] == pytest.approx(exact, abs=0.01)


def test_the_fit_predicts_other_requests_alone_and_in_batches():
    rng = np.random.default_rng(1)
    overlaps, held_out = Overlaps.measure(router(rng, 48, 300), 32), router(rng, 48, 300)
    model, tokens = ExpertModel.fit(overlaps), [2, 3, 4, 8, 16, 64, 256]
    measured = count_unique(held_out, 32, tokens)
    assert model.chain(tokens) == pytest.approx(measured, rel=0.02)
    assert ExpertModel.independent(overlaps).chain(8) > 1.08 * measured[3]

    for chains in ([1, 1, 1, 1], [8, 2, 2], [40, 1]):
        batches = []
        for _ in range(1000):
            requests, at = rng.permutation(held_out.shape[0]), rng.integers(250)
            rows = [held_out[own, at : at + n] for own, n in zip(requests, chains, strict=False)]
            batches.append(np.concatenate(rows))
        measured = count_unique(batches, 32, [sum(chains)])[0]
        assert model.batch(chains) == pytest.approx(measured, rel=0.02)


def test_the_papers_example():
    overlaps = Overlaps.given(128, 8, [0.38], apart=0.16)
    model = ExpertModel.fit(overlaps)
    assert overlaps.apart == pytest.approx(0.16)
    assert ExpertModel.uniform(128, 8).chain(4) == pytest.approx(29.1, abs=0.05)
    assert model.chain([0, 1, 2]) == pytest.approx([0, 8, 8 * (2 - 0.38)], abs=0.01)
    assert model.chain(4) == pytest.approx(20.4, rel=0.1)  # its other lags are not known
    assert model.apart([1, 4]) == pytest.approx(
        ExpertModel.independent(overlaps).chain([1, 4]), abs=0.01
    )
    assert model.apart(3, tokens=5) == pytest.approx(model.batch([5, 5, 0, 5]))


@given(SEEDS, st.integers(2, 300), st.sampled_from([(2, 1), (8, 2), (8, 7), (128, 8)]))
def test_any_sample_gives_a_curve_that_rises_within_bounds(seed, tokens, shape):
    rng, (experts, top_k) = np.random.default_rng(seed), shape
    routing = router(rng, 1, tokens, experts, top_k)[0]
    routing[:, 0] = routing[0, 0]  # a layer that never changes its mind
    routing[:, 1] = routing[np.arange(tokens) % 2, 1]  # and one that alternates
    unique = ExpertModel.fit(Overlaps.measure(routing, experts)).chain(LENGTHS)
    assert unique[1] == pytest.approx(top_k)
    assert (np.diff(unique) >= 0).all()
    assert (unique <= np.minimum(experts, 1.02 * top_k * LENGTHS)).all()


@pytest.mark.parametrize(
    ("experts", "top_k", "wanted", "apart"),
    [
        (128, 8, [0.38, 0.3, 0.26], 0.16),
        (128, 8, [0.38], None),
        (8, 2, [0.4, 0.45], None),
        (8, 2, [0.2], None),
        (16, 1, [1.0], None),
    ],
)
def test_drawn_routing_has_the_given_overlaps(experts, top_k, wanted, apart):
    overlaps = Overlaps.given(experts, top_k, wanted, apart)
    routing = draw_routing(overlaps, 6000, np.random.default_rng(0))
    assert routing.shape == (6000, 1, top_k)
    assert all(len(set(token.flat)) == top_k for token in routing)
    lags = range(1, len(wanted) + 1)
    assert [overlap([routing], lag) for lag in lags] == pytest.approx(wanted, abs=0.015)
    tokens = [2, 4, 8, 32]
    predicted = ExpertModel.fit(overlaps).chain(tokens)
    assert count_unique(routing, experts, tokens) == pytest.approx(predicted, rel=0.04)
    if apart:
        assert overlap([routing], 1000) == pytest.approx(apart, abs=0.015)


def test_routing_drawn_from_measured_statistics_has_the_routers_overlaps():
    rng = np.random.default_rng(2)
    real = router(rng, 16, 300)
    drawn = draw_routing(Overlaps.measure(real, 32), 5000, rng)
    for lag in (1, 2, 5, 50):
        assert overlap([drawn], lag) == pytest.approx(overlap(real, lag), abs=0.015)


@pytest.mark.parametrize(
    ("routing", "cause"),
    [
        ([], "no token"),
        (np.array([[[0, 1]]]), "two tokens"),
        (np.array([[[0, 4]]]), "outside 0 to 3"),
        (np.array([[[-1, 2]]]), "outside 0 to 3"),
        (np.array([[[2, 2]]]), "twice"),
        (np.array([[[0.0, 1.0]]]), "is int"),
        ([np.array([[[0, 1]]]), np.array([[[0]]])], "alike"),
    ],
)
def test_bad_routing_is_refused(routing, cause):
    with pytest.raises(ValueError, match=cause):
        Overlaps.measure(routing, 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((8, 8, [0.5]), "top-k"),
        ((8, 2, []), "give 1 to 255"),
        ((8, 2, [float("nan")]), "each from 0 to 1"),
        ((8, 2, [0.9, 0.3]), "no routing"),
        ((8, 6, [0.5]), "at least 0.6667"),
        ((128, 8, [0.1], 0.5), "at least 0.5"),
        ((8, 2, [0.5], 0.1), "from 0.25"),
    ],
)
def test_impossible_overlaps_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Overlaps.given(*arguments)


@pytest.mark.parametrize("tokens", [-1, MOST_TOKENS + 1])
def test_a_chain_out_of_range_is_refused(tokens):
    with pytest.raises(ValueError, match="0 to 256"):
        ExpertModel.uniform(8, 2).chain(tokens)
