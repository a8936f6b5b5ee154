import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.accept import accept_torch, accept_triton
from hspark_kernels.allocate import Grants
from hspark_kernels.choose import Chains
from support.kernels import both, history_of


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def accept(history, rows, tokens, target_tokens, graft=0, match=0, padding=0):
    """Each request is granted a token less than it has target tokens."""
    sizes, tokens = ints([len(own) for own in target_tokens]), torch.tensor(tokens)
    chains = Chains(
        tokens, *[tokens.float()] * 3, *(ints([n] * len(rows)) for n in (graft, 40, match, 0))
    )
    grants = Grants(sizes - 1, sizes.cumsum(0).int() - sizes)
    packed = torch.tensor([token for own in target_tokens for token in own] + [1] * padding)
    return both(accept_triton, accept_torch, history, rows, chains, grants, packed)


@given(st.integers(0, 2**32), st.sampled_from([2, 7, 8, 127, 255]), st.integers(0, 3))
def test_a_request_emits_its_target_tokens_up_to_the_first_that_differs(seed, chain, padding):
    rng = random.Random(seed)
    texts = [[7] * rng.randint(1, 20) for _ in range(3)]
    granted = [rng.choice([0, chain, rng.randint(0, chain)]) for _ in texts]
    target_tokens = [rng.choices([1, 2], [chain, 1], k=n + 1) for n in granted]
    history, rows = history_of(texts)
    graft, match = rng.randint(0, 2), rng.randint(0, 9)
    acceptance = accept(history, rows, [[1] * chain] * 3, target_tokens, graft, match, padding)
    for i, own in enumerate(target_tokens):
        accept_lengths = own[: own.index(2) + 1] if 2 in own else own
        assert acceptance.tokens[i, : acceptance.length[i]].tolist() == accept_lengths
        assert acceptance.bonus_token[i] == accept_lengths[-1]
        assert (
            history.tokens[rows[i], : history.length[rows[i]]].tolist() == texts[i] + accept_lengths
        )


@pytest.mark.parametrize(
    ("graft", "match", "cursor"), [(0, 30, 43), (2, 30, 41), (4, 30, 5), (0, 2, 5)]
)
def test_the_cursor_follows_long_copies_only(graft, match, cursor):
    history, rows = history_of([[7] * 60], cursors=[5])
    accept(history, rows, [[1] * 5], [[1, 1, 1, 2, 1, 1]], graft, match)
    assert history.cursor[rows].item() == cursor
    assert history.mark[rows].item() == (0 if cursor == 5 else 63)


def test_padding_gains_nothing():
    history, rows = history_of([[7] * 4, [8] * 4])
    assert accept(history, rows, [[1, 1]] * 2, [[1, 2], []]).length.tolist() == [2, 0]
    assert history.length[rows].tolist() == [6, 4]


def test_a_full_row_never_spills_into_the_next():
    history, rows = history_of([[7] * 4, [8] * 4], spare=3)
    neighbour = history.tokens[rows[0]].clone()
    for _ in range(3):
        accept(history, rows[1:], [[1, 1]], [[1, 1, 1]])
    assert history.tokens[rows[0]].equal(neighbour)
