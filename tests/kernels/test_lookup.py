import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hspark_kernels.lookup import lookup_torch, lookup_triton
from support.kernels import both, history_of


def lookup(texts, blocks, chain=12, slack=0, **state):
    history, rows = history_of(texts, **state)
    span = max(map(len, texts)) + slack
    return both(lookup_triton, lookup_torch, history, rows, torch.tensor(blocks), chain, span)


def by_definition(text, prefix, cursor):
    """(match, source), by trying every source."""
    whole = text + prefix

    def match(source):
        pairs = zip(whole[:source][::-1], whole[::-1], strict=False)
        return min(next((n for n, (a, b) in enumerate(pairs) if a != b), source), 256)

    def rank(source):
        return min(match(source), 32), -max(source - cursor, 4 * (cursor - source)), source

    source = max(range(len(text)), key=rank)
    return (match(source), source) if match(source) >= 2 else (0, 0)


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(1, 8), st.sampled_from([1, 2, 3, 30]))
def test_finds_the_best_match_after_every_prefix(seed, gamma, alphabet):
    rng = random.Random(seed)
    texts = [rng.choices(range(alphabet), k=rng.choice([1, 2, 5, 40, 150])) for _ in range(2)]
    blocks = [rng.choices(range(alphabet), k=gamma) for _ in texts]
    cursors = [rng.randrange(len(text)) for text in texts]
    found = lookup(texts, blocks, rng.choice([8, 13, 127]), rng.randrange(9), cursors=cursors)
    for i, (text, block, cursor) in enumerate(zip(texts, blocks, cursors, strict=True)):
        pairs = list(zip(found.match[i].tolist(), found.source[i].tolist(), strict=True))
        assert pairs == [by_definition(text, block[:j], cursor) for j in range(gamma + 1)]


def test_a_graft_resumes_the_copy_past_an_edit():
    found = lookup([[*range(10, 30), 10, 11, 12]], [[99, 14, 15]], chain=6)
    assert found.tokens[0].tolist() == [
        [13, 14, 15, 16, 17, 18],
        [99, -1, -1, -1, -1, -1],
        [99, 14, -1, -1, -1, -1],
        [99, 14, 15, 16, 17, 18],
    ]


@pytest.mark.parametrize(("cursor", "copied"), [(0, 7), (3, 8), (7, 9)])
def test_equal_matches_go_to_the_one_after_the_cursor(cursor, copied):
    found = lookup([[1, 2, 7, 1, 2, 8, 1, 2, 9, 5, 1, 2]], [[0]], cursors=[cursor])
    assert found.tokens[0, 0, 0] == copied


def test_a_copy_that_reaches_the_tip_repeats():
    found = lookup([[5, 1, 2, 3, 1, 2]], [[3]], chain=8)
    assert found.tokens[0].tolist() == [[3, 1, 2, 3, 1, 2, 3, 1]] * 2


@pytest.mark.parametrize(("room", "offered"), [(0, 0), (1, 0), (2, 1), (5, 4)])
def test_no_chain_runs_past_the_limit(room, offered):
    found = lookup([[1] * 6], [[1, 1]], limits=[6 + room])
    assert (found.tokens >= 0).sum(-1).tolist() == [[offered] * 3]


@pytest.mark.parametrize("source", [504, 505, 506, 512, 1017])
def test_a_match_across_two_splits(source):
    text = list(range(1100))
    found = lookup([text + text[source - 300 : source]], [text[source : source + 7]])
    assert found.source[0].tolist() == list(range(source, source + 8))
    assert found.match[0].tolist() == [256] * 8


@pytest.mark.slow
def test_a_history_longer_than_one_round_of_splits():
    text = list(range(70_000))
    found = lookup([text + text[69_000:69_040]], [[0]])
    assert (found.source[0, 0], found.match[0, 0]) == (69_040, 40)
