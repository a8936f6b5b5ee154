import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from hspark_kernels.allocate import Grants
from hspark_kernels.pack import BatchPositions, QueryOffsets, Rows, pack_torch, pack_triton
from support.kernels import both


@given(
    st.integers(0, 2**32),
    st.sampled_from([2, 7, 127, 255]),
    st.integers(1, 5),
    st.integers(0, 3),
    st.sampled_from([0, 3, 2000]),
    st.booleans(),
)
def test_chains_lie_end_to_end_and_padding_touches_nothing(seed, chain, real, padding, spare, even):
    rng, batch = random.Random(seed), real + padding
    torch.manual_seed(seed)
    granted = [rng.choice([0, chain, rng.randint(0, chain)]) for _ in range(real)] + [-1] * padding
    width = even * rng.randint(max(granted) + 1, chain + 1)
    lengths = torch.tensor([max(n + 1, width) for n in granted[:real]] + [0] * padding).int()
    grants = Grants(torch.tensor(granted).int(), lengths.cumsum(0).int() - lengths)
    table = torch.randint(1, 9999, (9, 600), dtype=torch.int32)
    positions = BatchPositions(table, *(torch.randint(high, (batch,)) for high in (9, 300, 99)))
    tokens, sampled = torch.randint(99, (batch, chain)), torch.randint(4, (batch,)).int()
    tier = int(lengths.sum()) + spare
    rows = Rows(*(torch.full((tier,), 7) for _ in Rows._fields))
    query_offsets = QueryOffsets(
        *(torch.full((batch + spare + n,), 7, dtype=torch.int32) for n in (0, 1))
    )
    chains = tokens, sampled, grants, torch.tensor(float(width))
    both(pack_triton, pack_torch, rows, query_offsets, positions, *chains)

    wanted = []
    for i in range(real):
        text = [positions.anchor[i], *tokens[i]]
        for offset in range(granted[i] + 1):
            position = positions.before[i] + offset
            sample = text[offset + 1] if offset < min(granted[i], sampled[i]) else -1
            wanted.append(
                [
                    text[offset],
                    position,
                    table[positions.pool_indices[i], position],
                    i,
                    offset,
                    sample,
                ]
            )
        for position in positions.before[i] + torch.arange(granted[i] + 1, lengths[i]):
            wanted.append([0, position, table[positions.pool_indices[i], position], 0, 0, -1])
    assert torch.stack(rows, dim=1).equal(torch.tensor(wanted + [[0, 0, 0, 0, 0, -1]] * spare))
    assert query_offsets.length.tolist() == lengths.tolist() + [0] * spare
    assert query_offsets.start.diff(prepend=torch.zeros(1)).tolist() == [
        0,
        *query_offsets.length.tolist(),
    ]
