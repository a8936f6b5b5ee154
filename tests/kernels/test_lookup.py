import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hspark_kernels.lookup import Search, lookup_torch, lookup_triton
from support.kernels import both, history_of


def lookup(texts, blocks, chain=12, slack=0, search=Search(), **state):  # noqa: B008
    history, rows = history_of(texts, **state)
    span, blocks = max(map(len, texts)) + slack, torch.tensor(blocks)
    return both(lookup_triton, lookup_torch, history, rows, blocks, chain, span, search)


def by_definition(text, prefix, cursor, chain, search):
    """(match, source, seconded), by trying every source."""
    whole = text + prefix

    def shared(ours, theirs):
        pairs = list(zip(ours, theirs, strict=False))
        return next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))

    def match(source):
        return min(shared(whole[:source][::-1], whole[::-1]), search.longest)

    def rank(source):
        return min(match(source), 15), -max(source - cursor, 4 * (cursor - source)), -source

    sources = sorted((s for s in range(len(text)) if match(s) >= search.shortest), key=rank)[::-1]
    if not sources or (prefix and not search.grafts):
        return 0, 0, 0
    copies = [(whole[source:] * chain)[:chain] for source in sources[:2]]
    return match(sources[0]), sources[0], 1 + shared(*copies) if sources[1:] else 0


@settings(max_examples=25)
@given(
    st.integers(0, 2**32),
    st.integers(1, 8),
    st.sampled_from([1, 2, 3, 30]),
    st.sampled_from([Search(), Search(), Search(5, 15, grafts=False, cursor=False)]),
)
def test_finds_the_best_match_after_every_prefix(seed, gamma, alphabet, search):
    rng = random.Random(seed)
    texts = [rng.choices(range(alphabet), k=rng.choice([1, 2, 5, 40, 150])) for _ in range(2)]
    blocks = [rng.choices(range(alphabet), k=gamma) for _ in texts]
    cursors = [rng.randrange(len(text)) for text in texts]
    starts = [rng.choice([0, -rng.randrange(len(text))]) for text in texts]
    state = {"starts": starts, "cursors": [a + b for a, b in zip(starts, cursors, strict=True)]}
    chain = rng.choice([8, 13, 127])
    found = lookup(texts, blocks, chain, rng.randrange(9), search, **state)
    for i, (text, block) in enumerate(zip(texts, blocks, strict=True)):
        source = (found.source[i] - starts[i]) * (found.match[i] > 0)
        got = torch.stack([found.match[i], source, found.seconded[i]], dim=1).tolist()
        cursor = cursors[i] * search.cursor
        wanted = [by_definition(text, block[:j], cursor, chain, search) for j in range(gamma + 1)]
        assert list(map(tuple, got)) == wanted


@pytest.mark.parametrize(("pair", "source", "origin"), [(1, -7, 1), (12, 4, 2), (22, 14, 3)])
def test_a_copy_knows_where_it_comes_from(pair, source, origin):
    text = [*range(30), pair, pair + 1]
    found = lookup([text], [[99]], starts=[-10], prompts=[10], cursors=[5])
    assert found.tokens[0, 0, 0] == pair + 2
    assert (found.source[0, 0], found.origin[0, 0]) == (source, origin)
    assert found.distance[0].tolist() == [source - 5, 0]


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


def test_each_request_has_its_own_width_and_may_copy_nothing():
    history, rows = history_of([[1] * 6] * 3)
    history.width[rows], history.copies[rows[2]] = torch.tensor([1, 5, 9]).int(), 0
    args = history, rows, torch.ones(3, 2).long(), 12, 6, Search()
    found = both(lookup_triton, lookup_torch, *args)
    assert (found.tokens >= 0).sum(-1).tolist() == [[0, 0, 0], [4, 4, 4], [0, 1, 2]]


def resuming(texts, blocks, cursors, marks):
    history, rows = history_of(texts, cursors)
    history.copies[rows], history.mark[rows] = 2, torch.tensor(marks).int()
    return both(lookup_triton, lookup_torch, history, rows, torch.tensor(blocks), 4, 99, Search())


@pytest.mark.parametrize(
    ("written", "copied"),
    [([99], [11, 12]), ([11], [12, 13]), ([99, 10], [11, 12]), ([99, 98], [-1, -1])],
    ids=["changed", "dropped", "inserted", "lost"],
)
def test_a_broken_copy_resumes_near_the_cursor(written, copied):
    found = resuming([[*range(30), *range(10), *written]], [[97]], cursors=[10], marks=[40])
    assert found.tokens[0, 0, :2].tolist() == copied


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([2, 4, 9]))
def test_resuming_reads_only_the_requests_own_text(seed, alphabet):
    rng = random.Random(seed)
    texts = [rng.choices(range(i * 10, i * 10 + alphabet), k=rng.randint(1, 30)) for i in range(3)]
    blocks = [rng.choices(text, k=3) for text in texts]
    cursors = [rng.randrange(len(text)) for text in texts]
    found = resuming(texts, blocks, cursors, [len(t) - rng.choice([1, 1, 2, 11]) for t in texts])
    for text, tokens, source in zip(texts, found.tokens, found.source, strict=True):
        assert set(tokens.flatten().tolist()) <= {*text, -1}
        assert 0 <= source.min() <= source.max() < len(text)


@pytest.mark.parametrize("source", [504, 505, 506, 512, 1017])
def test_a_match_across_two_splits(source):
    text = list(range(1100))
    found = lookup([text + text[source - 300 : source]], [text[source : source + 7]])
    assert found.source[0].tolist() == list(range(source, source + 8))
    assert found.match[0].tolist() == [256] * 8


@pytest.mark.slow
@pytest.mark.slow
def test_a_history_longer_than_one_round_of_splits():
    text = list(range(70_000))
    found = lookup([text + text[69_000:69_040]], [[0]])
    assert (found.source[0, 0], found.match[0, 0]) == (69_040, 40)
